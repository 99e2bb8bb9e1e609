# The library hides its internals, so some of its objects are linked again.
tilewise_test_program(unit banks.cpp cell_map.cpp dropout.cpp key_tiles.cpp lengths.cpp numbers.cpp oracle.cpp
  planner.cpp ranges.cpp split_kv.cpp
  "$<FILTER:$<TARGET_OBJECTS:tilewise>,INCLUDE,/(plan/.*|block_mask|lengths|operands|options|tensor|validate)[.]cpp>")
target_link_libraries(test_unit PRIVATE tilewise_internal)
if(kokkos IN_LIST TILEWISE_BACKENDS)
  target_sources(test_unit PRIVATE teams.cpp)
  # It instantiates every GPU tile, and then spends its time at barriers.
  set_source_files_properties(teams.cpp PROPERTIES COMPILE_OPTIONS -O0)
  option(TILEWISE_TEST_PAIRS "Build the tests that need AVX512-BF16 to run" ON)
  if(TILEWISE_TEST_PAIRS AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
    target_sources(test_unit PRIVATE packed_bf16.cpp)
    set_source_files_properties(packed_bf16.cpp PROPERTIES COMPILE_OPTIONS
      "$<$<NOT:$<BOOL:${TILEWISE_SANITIZE}>>:-O2>;-Wno-psabi")
  endif()
endif()
foreach(backend 75 80)
  foreach(pass forward backward decode)
    list(JOIN tilewise_sm${backend}_${pass}_tiles , policies)
    string(TOUPPER TILEWISE_SM${backend}_${pass}_POLICIES name)
    set_property(SOURCE banks.cpp APPEND PROPERTY COMPILE_DEFINITIONS ${name}=${policies})
  endforeach()
endforeach()
add_test(NAME unit COMMAND test_unit)

# These need the whole table of kernels, though no GPU, and expect a Kokkos for the CPU alone.
find_package(UsableKokkos)
if(sm90 IN_LIST TILEWISE_BACKENDS AND TILEWISE_KERNELS STREQUAL "." AND NOT UsableKokkos_GPU)
  tilewise_test_program(planning planning.cpp planning_sm90.cpp)
  add_test(NAME planning COMMAND test_planning)
  add_executable(kernel_table kernel_table.cpp)
  set_target_properties(kernel_table PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

  # They link all that the library links.
  get_target_property(parts tilewise LINK_LIBRARIES)
  foreach(program test_planning kernel_table)
    target_link_libraries(${program} PRIVATE $<TARGET_OBJECTS:tilewise> ${parts})
    add_dependencies(${program} tilewise)
  endforeach()
endif()
