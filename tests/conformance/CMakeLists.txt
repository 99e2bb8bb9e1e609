# One suite, run once for each target in target.cpp. One that cannot run here exits with 77.
add_library(tilewise_conformance OBJECT edges.cpp options.cpp promises.cpp random.cpp target.cpp
  backward_edges.cpp backward_options.cpp backward_promises.cpp merge.cpp packed.cpp
  append.cpp caches.cpp decode.cpp decode_promises.cpp fp8.cpp)
target_link_libraries(tilewise_conformance PRIVATE tilewise_test_main)
tilewise_test_program(conformance $<TARGET_OBJECTS:tilewise_conformance>)

foreach(target sm90 sm80 sm80.99k sm75 hip kokkos.cuda kokkos.hip)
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
    add_test(NAME conformance.kokkos.${isa} COMMAND test_conformance kokkos)
    set_tests_properties(conformance.kokkos.${isa} PROPERTIES
      ENVIRONMENT TILEWISE_CPU_ISA=${isa} SKIP_RETURN_CODE 77)
  endforeach()
endif()
