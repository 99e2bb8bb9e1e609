if(TILEWISE_BUILD_DEMO)
  add_executable(tilewise_demo demo.cpp)
  target_link_libraries(tilewise_demo PRIVATE tilewise_support)
endif()

if(NOT TILEWISE_BUILD_BENCHMARKS)
  return()
endif()
find_package(benchmark REQUIRED)
find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

# At configure time, so that linters find it without a build.
execute_process(COMMAND ${Python3_EXECUTABLE} -B ${CMAKE_CURRENT_SOURCE_DIR}/native_cases.py cases.new
                WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR} COMMAND_ERROR_IS_FATAL ANY)
configure_file(${CMAKE_CURRENT_BINARY_DIR}/cases.new cases.inc COPYONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS native_cases.py suites.py suites.csv)

add_executable(tilewise_bench suites.cpp)
target_include_directories(tilewise_bench PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(tilewise_bench PRIVATE tilewise_support benchmark::benchmark)

if(sm75 IN_LIST TILEWISE_BACKENDS)
  add_subdirectory(ladder)
endif()
