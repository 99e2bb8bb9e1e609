find_package(Catch2 REQUIRED)

# The tests' time goes to the library and the oracle, so their own code is not worth more than this.
add_compile_options(-O1)

add_library(tilewise_test_main OBJECT main.cpp)
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_include_directories(tilewise_test_main PUBLIC .)
target_link_libraries(tilewise_test_main PUBLIC Catch2::Catch2 tilewise_support)
if(Catch2_VERSION VERSION_LESS 3)
  target_compile_definitions(tilewise_test_main PUBLIC TILEWISE_CATCH2_V2)
endif()

function(tilewise_test_program name)
  add_executable(test_${name} ${ARGN})
  target_link_libraries(test_${name} PRIVATE tilewise_test_main tilewise_sanitizers)
  set_target_properties(test_${name} PROPERTIES
    LINKER_LANGUAGE CXX RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endfunction()

add_subdirectory(api)
add_subdirectory(conformance)
add_subdirectory(process)
add_subdirectory(released)
add_subdirectory(unit)
if(TILEWISE_BUILD_WARP_MODEL OR TILEWISE_BUILD_WAVEFRONT_MODEL)
  add_subdirectory(sim)
endif()
