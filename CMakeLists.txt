cmake_minimum_required(VERSION 3.22)
project(tilewise VERSION 0.1.0 DESCRIPTION "Exact attention in linear memory" LANGUAGES C CXX)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Options)
include(Backends)
include(Kernels)

add_library(tilewise SHARED
  backends/kokkos/backend.cpp
  src/plan/assumed.cpp
  src/plan/backend.cpp
  src/plan/backward.cpp
  src/plan/choice.cpp
  src/plan/estimate.cpp
  src/plan/layout.cpp
  src/plan/mask_summary.cpp
  src/plan/planner.cpp
  src/plan/routing.cpp
  src/runtime/api.cpp
  src/runtime/append.cpp
  src/runtime/block_mask.cpp
  src/runtime/dispatch.cpp
  src/runtime/lengths.cpp
  src/runtime/merge.cpp
  src/runtime/operands.cpp
  src/runtime/options.cpp
  src/runtime/tensor.cpp
  src/runtime/validate.cpp)
add_library(tilewise::tilewise ALIAS tilewise)
target_include_directories(tilewise PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_definitions(tilewise PRIVATE TILEWISE_VERSION="${PROJECT_VERSION}")
target_link_libraries(tilewise PRIVATE tilewise_internal)
# Idle OpenMP threads and Kokkos's exit handler outlive a dlclose, so the library stays mapped.
target_link_options(tilewise PRIVATE LINKER:-z,nodelete
  LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:--as-needed)
set_target_properties(tilewise PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION 1
  INSTALL_RPATH_USE_LINK_PATH ON
  LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)

# Each of these looks for its toolchain, and calls tilewise_add_backend if it is there.
add_subdirectory(backends/cuda)
add_subdirectory(backends/hip)
add_subdirectory(backends/kokkos)
foreach(vendor CUDA HIP)
  get_property(launcher GLOBAL PROPERTY TILEWISE_${vendor}_LAUNCHER)
  target_link_libraries(tilewise PRIVATE ${launcher})
endforeach()

get_property(TILEWISE_BACKENDS GLOBAL PROPERTY TILEWISE_BACKENDS)
tilewise_report_backends()

include(Static)
include(Install)

if(TILEWISE_BUILD_TESTS OR TILEWISE_BUILD_BENCHMARKS OR TILEWISE_BUILD_DEMO)
  add_subdirectory(tests/support)
endif()
if(TILEWISE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(TILEWISE_BUILD_BENCHMARKS OR TILEWISE_BUILD_DEMO)
  add_subdirectory(bench)
endif()
