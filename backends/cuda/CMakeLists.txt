if(NOT TILEWISE_CUDA)
  return()
endif()
include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  find_package(CUDAToolkit 12.5 QUIET)
endif()
tilewise_skip_unless(CUDA CUDAToolkit_FOUND)

enable_language(CUDA)
macro(tilewise_configure_cuda)
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # Each target names its own.
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake learned these in 3.25.2.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  set(CMAKE_CUDA_STANDARD 20)
endmacro()
tilewise_configure_cuda()
if(TILEWISE_STRICT)
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER ${PROJECT_SOURCE_DIR}/cmake/strict-nvcc)
endif()

function(tilewise_compile_for target)
  # ccache takes the short form, -gencode, for a debug flag, and then shares nothing between folders.
  list(TRANSFORM ARGN PREPEND --generate-code= OUTPUT_VARIABLE codes)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CUDA>:${codes};-Xfatbin=-compress-all>"
    "$<$<AND:$<COMPILE_LANGUAGE:CUDA>,$<BOOL:${TILEWISE_STRICT}>>:-Xptxas=-v;-Werror=all-warnings>")
endfunction()

# The runtime is linked statically and the driver found at run time, so the library loads anywhere.
add_library(tilewise_cuda OBJECT
  common/backward_rows.cu common/bias_gradient.cu common/platform.cpp common/tasks.cu)
tilewise_compile_for(tilewise_cuda arch=compute_75,code=sm_75 arch=compute_80,code=sm_80
  arch=compute_90,code=sm_90 arch=compute_80,code=compute_80)
target_link_libraries(tilewise_cuda PRIVATE tilewise_internal CUDA::cudart_static)
target_link_libraries(tilewise PRIVATE tilewise_cuda)
tilewise_announce(cuda)

function(tilewise_add_cuda_backend name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;GENCODE")
  add_library(tilewise_${name} OBJECT ${arg_SOURCES})
  tilewise_generate_kernels(${name} cuda/${name} cu)
  tilewise_compile_for(tilewise_${name} ${arg_GENCODE})
  target_link_libraries(tilewise_${name} PRIVATE CUDA::cudart_static)
  tilewise_add_backend(${name})
endfunction()

tilewise_add_cuda_backend(sm90
  SOURCES sm90/agenda.cu sm90/backend.cpp sm90/launch.cu
  GENCODE arch=compute_90a,code=sm_90a)

# The older backends ship machine code for their own cards, and PTX that the driver compiles for
# any newer one on first use.
set(TILEWISE_CUDA_PRECOMPILE "" CACHE STRING
  "Newer architectures, such as 90;120, for which to compile sm75 and sm80 ahead of time")
foreach(architecture 80 75)
  set(codes compute_${architecture} sm_${architecture})
  foreach(newer IN LISTS TILEWISE_CUDA_PRECOMPILE)
    list(APPEND codes sm_${newer})
  endforeach()
  list(TRANSFORM codes PREPEND arch=compute_${architecture},code=)
  tilewise_add_cuda_backend(sm${architecture} SOURCES sm${architecture}/backend.cpp GENCODE ${codes})
endforeach()
