if(TILEWISE_BUILD_DEMO)
  add_executable(tilewise_demo demo.cpp)
  target_link_libraries(tilewise_demo PRIVATE tilewise_support)
endif()

if(NOT TILEWISE_BUILD_BENCHMARKS)
  return()
endif()
find_package(benchmark REQUIRED)

file(READ suites.csv suites)
file(CONFIGURE OUTPUT suites.inc @ONLY CONTENT "R\"(@suites@)\"")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS suites.csv)

add_executable(tilewise_bench suites.cpp)
target_include_directories(tilewise_bench PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(tilewise_bench PRIVATE tilewise_support benchmark::benchmark)

if(sm75 IN_LIST TILEWISE_BACKENDS)
  add_subdirectory(ladder)
endif()
