if(NOT TILEWISE_HIP)
  return()
endif()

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

# A compiler that knows gfx950 also has generic targets, whose code runs on a whole family.
execute_process(COMMAND ${CMAKE_HIP_COMPILER} --target=amdgcn-amd-amdhsa -mcpu=gfx950 -nogpulib
  -fsyntax-only -x c /dev/null RESULT_VARIABLE is_older OUTPUT_QUIET ERROR_QUIET)
if(is_older)
  set(usual gfx90a gfx942 gfx1100 gfx1201)
else()
  set(usual gfx90a gfx942 gfx950 gfx11-generic gfx12-generic)
endif()
set(CMAKE_HIP_ARCHITECTURES "${usual}" CACHE STRING "The AMD architectures to compile for")

set(targets "")
foreach(architecture IN LISTS CMAKE_HIP_ARCHITECTURES)
  string(REGEX REPLACE ":.*" "" target ${architecture})  # Features may follow, as in gfx90a:xnack-.
  if(NOT target MATCHES "^gfx(90a|942|950|11[05][0-9]|120[0-9]|1[12]-generic)$")
    message(FATAL_ERROR "CMAKE_HIP_ARCHITECTURES has ${architecture}; expected some of gfx90a, "
      "gfx942, gfx950, gfx11-generic, gfx12-generic and the chips of those two families")
  endif()
  list(APPEND targets "\"${target}\"")
endforeach()
list(JOIN targets "," targets)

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

add_library(tilewise_hip OBJECT backend.cpp chips.cpp platform.cpp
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

# The common algorithm, for a build whose Kokkos has no HIP.
add_library(tilewise_hip_common OBJECT EXCLUDE_FROM_ALL common/launcher.cpp)
tilewise_generate_common_kernels(hip hip LAUNCHER hip ONLY "${TILEWISE_KERNELS}"
  F64 tilewise_hip_common MATRIX tilewise_hip_common)
target_link_libraries(tilewise_hip_common PRIVATE tilewise_internal)
set_property(GLOBAL PROPERTY TILEWISE_HIP_LAUNCHER tilewise_hip_common)

set_source_files_properties(chips.cpp PROPERTIES COMPILE_DEFINITIONS TILEWISE_HIP_TARGETS=${targets})
foreach(target tilewise_hip tilewise_hip_common)
  # -mcumode keeps an RDNA workgroup on one compute unit, so a barrier need not invalidate a cache.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:HIP>:-O3;-mcumode;-Wall;-Wextra;-Wshadow>"
    "$<$<COMPILE_LANGUAGE:HIP>:-Wno-missing-field-initializers>"
    "$<$<AND:$<COMPILE_LANGUAGE:HIP>,$<BOOL:${TILEWISE_STRICT}>>:-Werror>")
  target_link_libraries(${target} PRIVATE tilewise_hip_runtime)
endforeach()
tilewise_add_backend(hip)

# CMake assumes that the loader searches any folder that a compiler does, which ROCm's need not be.
cmake_path(GET TILEWISE_HIP_LIBRARY PARENT_PATH runtime_folder)
if(NOT runtime_folder MATCHES "^(/usr)?/lib")
  set_property(TARGET tilewise APPEND PROPERTY BUILD_RPATH ${runtime_folder})
  set_property(TARGET tilewise APPEND PROPERTY INSTALL_RPATH ${runtime_folder})
endif()
set_target_properties(tilewise PROPERTIES
  LINKER_LANGUAGE CXX HIP_ARCHITECTURES "${CMAKE_HIP_ARCHITECTURES}")
