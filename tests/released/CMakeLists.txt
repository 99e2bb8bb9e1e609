# A release's examples run on today's library. See README.md.

set(release ${CMAKE_CURRENT_SOURCE_DIR}/0.1.0)

# `headers` is "old" for the release's own, which checks the ABI, or "new" for today's, which checks
# that the source still compiles.
function(tilewise_released_example source headers expected)
  cmake_path(GET source STEM stem)
  set(name released_${stem}_${headers}_headers)
  add_executable(${name} ${release}/examples/${source})
  target_link_libraries(${name} PRIVATE tilewise::tilewise)
  target_compile_options(${name} PRIVATE -O0)
  if(headers STREQUAL old)
    target_include_directories(${name} BEFORE PRIVATE ${release}/include)
  endif()
  set_target_properties(${name} PROPERTIES C_STANDARD 99 EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "^${expected}\n$")
endfunction()

if(kokkos IN_LIST TILEWISE_BACKENDS)
  foreach(headers old new)
    tilewise_released_example(c.c ${headers} "2 3 4 5\n8 6 4 2")
    tilewise_released_example(cpp.cpp ${headers} "2 3 4 5\n8 6 4 2")
    set_target_properties(released_cpp_${headers}_headers PROPERTIES CXX_STANDARD 17)
  endforeach()

  find_package(UsableKokkos REQUIRED)
  if(NOT TILEWISE_SANITIZE)  # Its thousand rows are slow there, and reach nothing new.
    tilewise_released_example(kokkos.cpp old "2 3 4 5")
    tilewise_link_kokkos(released_kokkos_old_headers)
    if(UsableKokkos_GPU)  # It cannot start without its card.
      set_tests_properties(released_kokkos_old_headers PROPERTIES LABELS gpu)
    endif()
  endif()
endif()

# CUDA is enabled as a language only under backends/cuda, so nvcc is called directly.
if(TARGET tilewise_cuda AND NOT TILEWISE_SANITIZE)
  add_custom_command(OUTPUT released_decode
    COMMAND ${CMAKE_CUDA_COMPILER} -std=c++17 -arch=sm_75 -ccbin ${CMAKE_CXX_COMPILER}
      -I${release}/include ${release}/examples/decode.cu -o released_decode
      -L$<TARGET_FILE_DIR:tilewise> -ltilewise -Xlinker -rpath=$<TARGET_FILE_DIR:tilewise>
    DEPENDS ${release}/examples/decode.cu)
  add_custom_target(released_decode_old_headers ALL DEPENDS released_decode)
  add_dependencies(released_decode_old_headers tilewise)
  add_test(NAME released_decode_old_headers COMMAND ${CMAKE_CURRENT_BINARY_DIR}/released_decode)
  set_tests_properties(released_decode_old_headers PROPERTIES
    LABELS gpu PASS_REGULAR_EXPRESSION "40 steps match" SKIP_REGULAR_EXPRESSION "nothing was run")
endif()
