if(NOT TILEWISE_HIP)
  return()
endif()

# Set before the search, which would otherwise pick the architectures of this machine's cards.
set(supported gfx90a gfx942 gfx1100 gfx1201)
set(CMAKE_HIP_ARCHITECTURES "${supported}" CACHE STRING "The AMD architectures to compile for")

# An ordinary ROCm install need not be on PATH.
if(NOT CMAKE_HIP_COMPILER AND NOT DEFINED ENV{HIPCXX})
  find_program(CMAKE_HIP_COMPILER clang++
    PATHS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES llvm/bin NO_DEFAULT_PATH)
endif()
if(NOT CMAKE_HIP_COMPILER)
  unset(CMAKE_HIP_COMPILER CACHE)
  find_program(TILEWISE_HIPCONFIG hipconfig)
  if(TILEWISE_HIPCONFIG OR DEFINED ENV{HIPCXX})
    include(CheckLanguage)
    check_language(HIP)
  endif()
endif()
tilewise_skip_unless(HIP CMAKE_HIP_COMPILER)

set(architecture_numbers "")
foreach(architecture IN LISTS CMAKE_HIP_ARCHITECTURES)
  string(REGEX REPLACE ":.*" "" chip ${architecture})  # Features may follow, as in gfx90a:xnack-.
  if(NOT chip IN_LIST supported)
    message(FATAL_ERROR "CMAKE_HIP_ARCHITECTURES has ${architecture}; expected some of ${supported}")
  endif()
  string(REPLACE gfx 0x number ${chip})
  list(APPEND architecture_numbers ${number})
endforeach()
list(JOIN architecture_numbers "," architecture_numbers)

enable_language(HIP)
set(CMAKE_HIP_STANDARD 20)
set(CMAKE_HIP_VISIBILITY_PRESET hidden)
set(CMAKE_HIP_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})

# HIP's runtime for host code, which the C++ compiler builds and links.
find_library(TILEWISE_HIP_LIBRARY amdhip64 HINTS ${CMAKE_HIP_COMPILER_ROCM_ROOT}/lib REQUIRED)
find_path(TILEWISE_HIP_INCLUDE_DIR hip/hip_runtime_api.h
  HINTS ${CMAKE_HIP_COMPILER_ROCM_ROOT}/include REQUIRED)
add_library(tilewise_hip_runtime INTERFACE)
target_include_directories(tilewise_hip_runtime SYSTEM INTERFACE ${TILEWISE_HIP_INCLUDE_DIR})
target_compile_definitions(tilewise_hip_runtime INTERFACE __HIP_PLATFORM_AMD__)
target_link_libraries(tilewise_hip_runtime INTERFACE ${TILEWISE_HIP_LIBRARY})

add_library(tilewise_hip OBJECT backend.cpp platform.cpp
  bias_gradient.hip combine.hip sink_gradient.hip split_q_sum.hip tasks.hip)
tilewise_generate_kernels(hip hip hip)

# Clang reads HIP's headers again for each architecture, which takes as long as compiling a kernel.
# So the kernels share six translation units.
get_target_property(kernel_sources tilewise_hip SOURCES)
list(FILTER kernel_sources INCLUDE REGEX "\\.hip$")
set_source_files_properties(${kernel_sources} PROPERTIES HEADER_FILE_ONLY ON)
set(unit 0)
foreach(source IN LISTS kernel_sources)
  cmake_path(ABSOLUTE_PATH source)
  string(APPEND includes_${unit} "#include \"${source}\"\n")
  math(EXPR unit "(${unit} + 1) % 6")
endforeach()
foreach(unit RANGE 5)
  if(includes_${unit})
    file(CONFIGURE OUTPUT unit_${unit}.hip CONTENT "${includes_${unit}}")
    target_sources(tilewise_hip PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/unit_${unit}.hip)
  endif()
endforeach()

set_source_files_properties(backend.cpp PROPERTIES
  COMPILE_DEFINITIONS TILEWISE_HIP_ARCHITECTURES=${architecture_numbers})
# -mcumode keeps an RDNA workgroup on one compute unit, so a barrier need not invalidate a cache.
target_compile_options(tilewise_hip PRIVATE
  "$<$<COMPILE_LANGUAGE:HIP>:-O3;-mcumode;-Wall;-Wextra;-Wshadow>"
  "$<$<COMPILE_LANGUAGE:HIP>:-Wno-missing-field-initializers>"
  "$<$<AND:$<COMPILE_LANGUAGE:HIP>,$<BOOL:${TILEWISE_STRICT}>>:-Werror>")
target_link_libraries(tilewise_hip PRIVATE tilewise_hip_runtime)
tilewise_add_backend(hip)

# CMake assumes that the loader searches any folder that a compiler does, which ROCm's need not be.
cmake_path(GET TILEWISE_HIP_LIBRARY PARENT_PATH runtime_folder)
if(NOT runtime_folder MATCHES "^(/usr)?/lib")
  set_property(TARGET tilewise APPEND PROPERTY BUILD_RPATH ${runtime_folder})
  set_property(TARGET tilewise APPEND PROPERTY INSTALL_RPATH ${runtime_folder})
endif()
set_target_properties(tilewise PROPERTIES
  LINKER_LANGUAGE CXX HIP_ARCHITECTURES "${CMAKE_HIP_ARCHITECTURES}")
