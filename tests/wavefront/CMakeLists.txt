# The conformance suite on a model of an AMD GPU. A program is the library's runtime and the whole of
# backends/hip, compiled for the CPU with replacements/ ahead on the include path. It needs no ROCm.
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(FATAL_ERROR "The wavefront model's fibers are written for Linux on x86-64")
endif()

add_library(tilewise_model_settings INTERFACE)
target_include_directories(tilewise_model_settings INTERFACE replacements ..)
target_link_libraries(tilewise_model_settings INTERFACE tilewise_internal)
target_link_options(tilewise_model_settings INTERFACE -fsanitize=address,undefined)

set(root ${PROJECT_SOURCE_DIR})
add_library(tilewise_model OBJECT
  banks.cpp chip.cpp fibers.cpp lds.cpp matrix_unit.cpp runtime.cpp workgroup.cpp
  ${root}/backends/hip/backend.cpp ${root}/backends/hip/platform.cpp
  ${root}/src/runtime/dispatch.cpp ${root}/tests/support/device.cpp)
target_include_directories(tilewise_model PRIVATE ${root}/src/include)
target_compile_definitions(tilewise_model PRIVATE
  TILEWISE_HAS_HIP TILEWISE_HIP_ARCHITECTURES=0x90a,0x942,0x1100,0x1201)
# The switch between fibers returns to another stack, which a shadow stack would forbid.
target_compile_options(tilewise_model PRIVATE -O3 -march=x86-64-v3 -fcf-protection=none)
set_source_files_properties(${root}/src/runtime/dispatch.cpp PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(tilewise_model PRIVATE tilewise_model_settings)

add_library(tilewise_model_checks OBJECT checks.cpp planning.cpp)
target_link_libraries(tilewise_model_checks PRIVATE tilewise_model_settings tilewise_test_main)

set(element_f16 Half)
set(element_bf16 BFloat16)
set(policies_forward tiles)
set(policies_backward backward_tiles)
set(entries "")
foreach(pass forward backward)
  foreach(type IN LISTS tilewise_hip_types)
    foreach(tiles IN LISTS tilewise_hip_${pass}_tiles)
      string(APPEND entries "${pass}<${element_${type}}, ${policies_${pass}}::${tiles}>"
        "(\"hip_${pass}_${type}_${tiles}\"),\n")
    endforeach()
  endforeach()
endforeach()
file(CONFIGURE OUTPUT kernels.inc CONTENT "${entries}")

function(tilewise_model_program family chip)
  string(TOLOWER test_wavefront_${family} program)
  # The objects come first, so the linker takes neither dispatch nor devices from elsewhere.
  add_executable(${program} kernels.cpp
    $<FILTER:$<TARGET_OBJECTS:tilewise>,EXCLUDE,dispatch>
    $<TARGET_OBJECTS:tilewise_conformance> $<TARGET_OBJECTS:tilewise_test_main>)
  add_dependencies(${program} tilewise_support)
  target_include_directories(${program} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  target_compile_definitions(${program} PRIVATE TILEWISE_MODEL_FAMILY=k${family})
  target_compile_options(${program} PRIVATE -O1 -g1 -Wno-psabi -fno-strict-aliasing
    -fsanitize=address,alignment,signed-integer-overflow -fno-sanitize-recover=all)
  target_link_libraries(${program} PRIVATE tilewise_model tilewise_model_checks
    tilewise_model_settings $<TARGET_FILE:tilewise_support> Catch2::Catch2)
  set_target_properties(${program} PROPERTIES
    LINKER_LANGUAGE CXX RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

  add_test(NAME wavefront.${chip} COMMAND ${program} hip.model)
  set_tests_properties(wavefront.${chip} PROPERTIES
    ENVIRONMENT TILEWISE_MODEL_CHIP=${chip} LABELS wavefront COST 100)

  # Each fault must fail the suite, and for the right reason.
  function(expect_failure fault tests symptom)
    add_test(NAME wavefront.${chip}.${fault} COMMAND ${program} hip.model ${tests} --abort)
    set_tests_properties(wavefront.${chip}.${fault} PROPERTIES
      ENVIRONMENT "TILEWISE_MODEL_CHIP=${chip};TILEWISE_MODEL_FAULT=${fault}"
      PASS_REGULAR_EXPRESSION "FAILED:.*${symptom}" LABELS wavefront)
  endfunction()
  expect_failure(layout "[sample]~[backward]" "out at batch .* expected")
  expect_failure(forward.barrier1 "[sample]~[backward]" "reads LDS byte")
  expect_failure(forward.barrier2 "[sample]~[backward]" "reads LDS byte")
  expect_failure(backward.barrier1 "[sample][backward]" "reads LDS byte")
  expect_failure(backward.barrier2 "[sample][backward]" "LDS byte .*race")
  expect_failure(sink_gradient.barrier1 "*d_bias and d_sinks" "reads LDS byte")
endfunction()

tilewise_model_program(Cdna gfx942)
tilewise_model_program(Rdna3 gfx1100)
tilewise_model_program(Rdna4 gfx1201)

# clang-tidy reads every layout in any one of them.
set_target_properties(test_wavefront_rdna3 test_wavefront_rdna4 PROPERTIES
  EXPORT_COMPILE_COMMANDS OFF)
