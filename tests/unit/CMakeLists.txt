tilewise_test_program(unit dropout.cpp numbers.cpp oracle.cpp ranges.cpp)
target_link_libraries(test_unit PRIVATE tilewise_internal)
add_test(NAME unit COMMAND test_unit)

# Planning needs the whole table of kernels, though no GPU.
if(sm90 IN_LIST TILEWISE_BACKENDS AND TILEWISE_KERNELS STREQUAL ".")
  # The library hides its internals, so this links what the library links.
  get_target_property(parts tilewise LINK_LIBRARIES)
  tilewise_test_program(planning planning.cpp $<TARGET_OBJECTS:tilewise>)
  target_link_libraries(test_planning PRIVATE ${parts})
  add_test(NAME planning COMMAND test_planning)
endif()
