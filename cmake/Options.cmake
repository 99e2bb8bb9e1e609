# What a user can choose, and the settings that all of Tilewise's own targets share.

include(GNUInstallDirs)

foreach(toolchain CUDA HIP KOKKOS)
  set(TILEWISE_${toolchain} AUTO CACHE STRING "Build with ${toolchain}: ON, OFF, or AUTO if found")
endforeach()
set(TILEWISE_KERNELS "." CACHE STRING "Compile only the GPU kernels whose names match this regex")
option(TILEWISE_STATIC "Also build the static library, tilewise::static" OFF)
option(TILEWISE_BUILD_TESTS "Build the tests (needs Catch2)" OFF)
option(TILEWISE_BUILD_WARP_MODEL "With the tests, run the CUDA kernels on the CPU" OFF)
option(TILEWISE_BUILD_WAVEFRONT_MODEL "With the tests, run the HIP kernels on the CPU" OFF)
option(TILEWISE_BUILD_BENCHMARKS "Build the benchmarks (needs Google Benchmark)" OFF)
option(TILEWISE_BUILD_DEMO "Build the program that ci/demo runs" OFF)
option(TILEWISE_STRICT "Fail on warnings, on spills in plain kernels and on serialised wgmma" OFF)
option(TILEWISE_SANITIZE "Check the library's host code with ASan and UBSan" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_program(TILEWISE_CCACHE ccache)
if(TILEWISE_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # CCACHE_BASEDIR makes paths relative, so build folders at the same depth share their objects.
  # CCACHE_DEPEND saves a run of the preprocessor on every cache miss.
  set(CMAKE_CXX_COMPILER_LAUNCHER
    ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_DEPEND=1 ${TILEWISE_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()

add_library(tilewise_warnings INTERFACE)
target_compile_options(tilewise_warnings INTERFACE
  "$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
  "$<$<AND:$<BOOL:${TILEWISE_STRICT}>,$<COMPILE_LANGUAGE:C,CXX>>:-Werror>")

# Instruments the library, and the tests that include its code. The oracle and the conformance suite
# only call the library, so they are not instrumented; ASan still guards the memory they allocate.
add_library(tilewise_sanitizers INTERFACE)
if(TILEWISE_SANITIZE)
  target_compile_options(tilewise_sanitizers INTERFACE
    -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -Wno-error)
  add_link_options(-fsanitize=address,undefined)
endif()

add_library(tilewise_internal INTERFACE)
target_include_directories(tilewise_internal INTERFACE
  ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/backends)
target_link_libraries(tilewise_internal INTERFACE tilewise_warnings tilewise_sanitizers)
