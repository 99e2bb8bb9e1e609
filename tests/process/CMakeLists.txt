find_package(OpenMP QUIET COMPONENTS CXX)
if(NOT kokkos IN_LIST TILEWISE_BACKENDS OR NOT OpenMP_CXX_FOUND)
  return()
endif()

# The program links neither Tilewise nor OpenMP, so that each scenario decides when they load.
add_library(host_openmp MODULE host_openmp.cpp)
target_link_libraries(host_openmp PRIVATE OpenMP::OpenMP_CXX tilewise_warnings)

add_executable(test_process scenarios.cpp)
add_dependencies(test_process tilewise host_openmp)
target_include_directories(test_process PRIVATE .. ${PROJECT_SOURCE_DIR}/src/include)
target_compile_definitions(test_process PRIVATE
  TILEWISE_LIBRARY="$<TARGET_FILE:tilewise>" HOST_OPENMP_LIBRARY="$<TARGET_FILE:host_openmp>")
find_package(Threads REQUIRED)
target_link_libraries(test_process PRIVATE tilewise_warnings Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(test_process PROPERTIES
  ENABLE_EXPORTS ON RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# Each scenario is a process of its own, which must print nothing. ASan itself needs terabytes of
# address space, and does not survive a fork among threads.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS scenarios.cpp)
file(STRINGS scenarios.cpp entries REGEX "^    SCENARIO")
foreach(entry IN LISTS entries)
  string(REGEX MATCH "[a-z0-9_]+" scenario "${entry}")
  add_test(NAME process.${scenario} COMMAND test_process ${scenario})
  set_tests_properties(process.${scenario} PROPERTIES FAIL_REGULAR_EXPRESSION . LABELS no-sanitizer)
endforeach()
