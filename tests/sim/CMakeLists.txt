# Models of GPUs, on which a CPU runs the kernels' own source lane by lane. A model's program is the
# conformance suite, the library's runtime and one GPU backend. The backend is compiled as plain C++,
# with the model's replacements/ ahead of the vendor's headers on the include path.
#
# Tests labelled `exhaustive` repeat a schedule or a type that the others already cover.
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(FATAL_ERROR "The GPU models' fibers are written for Linux on x86-64")
endif()

set(root ${PROJECT_SOURCE_DIR})

add_library(tilewise_sim_settings INTERFACE)
target_include_directories(tilewise_sim_settings INTERFACE ${root}/tests ${root}/src/include)
target_link_libraries(tilewise_sim_settings INTERFACE tilewise_internal)

add_library(tilewise_sim OBJECT common/arithmetic.cpp common/faults.cpp common/fibers.cpp)
# The switch between fibers returns to another stack, which a shadow stack would forbid.
target_compile_options(tilewise_sim PRIVATE
  -O3 -march=x86-64-v3 -fcf-protection=none -fno-omit-frame-pointer)
target_link_libraries(tilewise_sim PRIVATE tilewise_sim_settings)

# How kernels are compiled. ASan checks the bounds of their plain accesses to global and shared
# memory. It leaves out their stacks, which on a GPU are registers.
set(tilewise_sim_kernel_options -O1 -g1 -march=x86-64-v3 -fno-strict-aliasing
  -fsanitize=address,alignment --param=asan-stack=0 -fno-sanitize-recover=all
  -Wno-psabi -Wno-maybe-uninitialized -Wno-unknown-pragmas)

# These files list the backends and devices that a build has, so each model compiles its own.
set(tilewise_sim_registries
  ${root}/src/runtime/dispatch.cpp ${root}/backends/kokkos/backend.cpp ${root}/tests/support/device.cpp)

# Links the conformance suite with a model's object libraries.
function(tilewise_sim_program name)
  add_executable(${name}
    $<TARGET_OBJECTS:tilewise_conformance> $<TARGET_OBJECTS:tilewise_test_main>
    $<FILTER:$<TARGET_OBJECTS:tilewise>,EXCLUDE,dispatch|kokkos/backend>
    $<FILTER:$<TARGET_OBJECTS:tilewise_support>,EXCLUDE,/device[.]cpp>)
  target_link_libraries(${name} PRIVATE tilewise_sim ${ARGN} Catch2::Catch2)
  target_link_options(${name} PRIVATE -fsanitize=address,undefined)
  set_target_properties(${name} PROPERTIES
    LINKER_LANGUAGE CXX RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endfunction()

# Adds a test, labelled with the first word of its name.
#
#   TYPE     Tests that loop over the 16-bit types take only this one.
#   FAULT    Plants this fault. The test then passes only if the suite fails with SYMPTOM, a regex.
function(tilewise_sim_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg EXHAUSTIVE "TYPE;FAULT;SYMPTOM;COST" "COMMAND;ENVIRONMENT")
  string(REGEX MATCH "^[a-z]+" labels ${name})
  if(arg_EXHAUSTIVE)
    list(APPEND labels exhaustive)
  endif()
  if(arg_TYPE)
    list(APPEND arg_ENVIRONMENT TILEWISE_TEST_TYPE=${arg_TYPE})
  endif()
  if(arg_FAULT)
    list(APPEND arg_COMMAND --abort)
    list(APPEND arg_ENVIRONMENT TILEWISE_MODEL_FAULT=${arg_FAULT})
  endif()
  add_test(NAME ${name} COMMAND ${arg_COMMAND})
  set_tests_properties(${name} PROPERTIES
    LABELS "${labels}" ENVIRONMENT "${arg_ENVIRONMENT}" COST "${arg_COST}" TIMEOUT 1800)
  if(arg_FAULT)
    string(REPLACE " " "[ \n]+" symptom "${arg_SYMPTOM}")  # Catch2 wraps its lines.
    set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "FAILED:.*${symptom}")
  endif()
endfunction()

if(TILEWISE_BUILD_WARP_MODEL)
  add_subdirectory(nvidia)
endif()
if(TILEWISE_BUILD_WAVEFRONT_MODEL)
  add_subdirectory(amd)
endif()
