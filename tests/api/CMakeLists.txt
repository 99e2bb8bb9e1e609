add_test(NAME exports COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check-exports $<TARGET_FILE:tilewise>)

# A const output still compiles, for the sake of released programs, but not in silence.
add_test(NAME const_output COMMAND ${CMAKE_CXX_COMPILER} -std=c++17 -fsyntax-only
  -I${PROJECT_SOURCE_DIR}/src/include ${CMAKE_CURRENT_SOURCE_DIR}/const_output.cpp)
set_tests_properties(const_output PROPERTIES
  PASS_REGULAR_EXPRESSION "this output is const" FAIL_REGULAR_EXPRESSION "error")

if(NOT kokkos IN_LIST TILEWISE_BACKENDS)
  return()
endif()

tilewise_test_program(api abi.cpp append.cpp cpp_layer.cpp errors.cpp merge.cpp plans.cpp threads.cpp)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)
target_include_directories(test_api SYSTEM PRIVATE ${DLPACK_INCLUDE_DIR})
add_test(NAME api COMMAND test_api)

find_package(UsableKokkos REQUIRED)
tilewise_test_program(views views.cpp)
tilewise_link_kokkos(test_views)
add_test(NAME views COMMAND test_views)
if(UsableKokkos_GPU)  # It cannot start without its card.
  set_tests_properties(views PROPERTIES LABELS gpu)
endif()
