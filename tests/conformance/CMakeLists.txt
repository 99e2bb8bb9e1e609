# One suite, run once for each target in target.cpp. One that cannot run here exits with 77.
#
#   test_conformance <target> [Catch2's arguments]
#
# The tests tagged [sample] reach every kernel and every option, in both passes.
# TILEWISE_TEST_TYPE=float16 (or bfloat16, float32, float64) narrows the loops over types to one.
# TILEWISE_TEST_MARGINS=1 prints how close each accuracy check came to its limit.
add_library(tilewise_conformance OBJECT accuracy.cpp edges.cpp options.cpp promises.cpp random.cpp target.cpp
  backward_edges.cpp backward_options.cpp backward_promises.cpp merge.cpp packed.cpp
  append.cpp caches.cpp decode.cpp decode_promises.cpp fp8.cpp serving.cpp short.cpp
  training.cpp block_masks.cpp mask_building.cpp top_k.cpp wide_heads.cpp)
target_link_libraries(tilewise_conformance PRIVATE tilewise_test_main)
# Catch2's header takes longer to compile than most of these files.
set_target_properties(tilewise_conformance PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 8)
tilewise_test_program(conformance $<TARGET_OBJECTS:tilewise_conformance>)

foreach(target sm90 sm90.persistent sm80 sm80.99k sm75 hip kokkos.cuda kokkos.turing kokkos.hip)
  add_test(NAME conformance.${target} COMMAND test_conformance ${target})
  set_tests_properties(conformance.${target} PROPERTIES SKIP_RETURN_CODE 77 LABELS gpu TIMEOUT 900)
endforeach()

# Kokkos has a stream of its own, and must be made to use the caller's.
foreach(target kokkos.cuda kokkos.hip)
  add_test(NAME conformance.${target}.stream COMMAND test_conformance ${target})
  set_tests_properties(conformance.${target}.stream PROPERTIES
    ENVIRONMENT TILEWISE_SIDE_STREAM=1 SKIP_RETURN_CODE 77 LABELS gpu TIMEOUT 900)
endforeach()

if(kokkos IN_LIST TILEWISE_BACKENDS)
  # A named instruction set turns off bf16 dot products and AMX, so only this run has them.
  add_test(NAME conformance.kokkos COMMAND test_conformance kokkos)
  set_tests_properties(conformance.kokkos PROPERTIES ENVIRONMENT TILEWISE_CPU_ISA=)
  foreach(isa avx512 avx2 portable)
    set(name conformance.kokkos.${isa})
    add_test(NAME ${name} COMMAND test_conformance kokkos [sample])
    add_test(NAME ${name}.rest COMMAND test_conformance kokkos ~[sample])
    set_tests_properties(${name} ${name}.rest PROPERTIES
      ENVIRONMENT TILEWISE_CPU_ISA=${isa} SKIP_RETURN_CODE 77)
    set_tests_properties(${name}.rest PROPERTIES LABELS exhaustive)
  endforeach()
endif()
