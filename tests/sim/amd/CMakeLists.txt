# The wavefront model: backends/hip on a model of an AMD GPU. It needs no ROCm. Each family of chips
# has a program, and TILEWISE_MODEL_CHIP picks the chip:
#
#   TILEWISE_MODEL_CHIP=gfx1100 build/hip/tests/test_wavefront_rdna3 hip.model [Catch2's arguments]

add_library(tilewise_wavefront_settings INTERFACE)
target_include_directories(tilewise_wavefront_settings INTERFACE replacements)
target_link_libraries(tilewise_wavefront_settings INTERFACE tilewise_sim_settings)

add_library(tilewise_wavefront_model OBJECT
  banks.cpp chip.cpp lds.cpp matrix_unit.cpp runtime.cpp workgroup.cpp)
target_compile_options(tilewise_wavefront_model PRIVATE -O3 -march=x86-64-v3)
target_link_libraries(tilewise_wavefront_model PRIVATE tilewise_wavefront_settings)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS ${root}/backends/hip/*.cpp)
add_library(tilewise_wavefront_host OBJECT ${host_sources} ${tilewise_sim_registries})
target_compile_definitions(tilewise_wavefront_host PRIVATE
  TILEWISE_HAS_HIP
  [[TILEWISE_HIP_TARGETS="gfx90a","gfx942","gfx950","gfx11-generic","gfx12-generic"]])
target_link_libraries(tilewise_wavefront_host PRIVATE tilewise_wavefront_settings)

add_library(tilewise_wavefront_checks OBJECT checks.cpp planning.cpp)
target_compile_options(tilewise_wavefront_checks PRIVATE -O0)
target_link_libraries(tilewise_wavefront_checks PRIVATE
  tilewise_wavefront_settings tilewise_test_main)

# What kernels.cpp includes: the backend's small kernels, and the entries of its table.
file(GLOB small_kernels CONFIGURE_DEPENDS RELATIVE ${root}/backends ${root}/backends/hip/*.hip)
list(TRANSFORM small_kernels REPLACE ".+" "#include \"\\0\"\n")
string(CONCAT includes ${small_kernels})
file(CONFIGURE OUTPUT small_kernels.inc CONTENT "${includes}")

set(element_f16 Half)
set(element_bf16 BFloat16)
set(entries "")
foreach(pass forward backward)
  foreach(type IN LISTS tilewise_hip_types)
    foreach(tiles IN LISTS tilewise_hip_${pass}_tiles)
      set(name hip_${pass}_${type}_${tiles})
      if(name MATCHES "${TILEWISE_KERNELS}")
        string(APPEND entries
          "${pass}<${element_${type}}, ${pass}_policies::${tiles}>(\"${name}\"),\n")
      endif()
    endforeach()
  endforeach()
endforeach()
file(CONFIGURE OUTPUT table_entries.inc CONTENT "${entries}")

foreach(family Cdna Rdna3 Rdna4)
  string(TOLOWER wavefront_${family} name)
  add_library(tilewise_${name} OBJECT kernels.cpp)
  tilewise_generate_common_kernels(hip cpp LAUNCHER hip ONLY "${TILEWISE_KERNELS}"
    F64 tilewise_${name} MATRIX tilewise_${name})
  target_include_directories(tilewise_${name} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  target_compile_definitions(tilewise_${name} PRIVATE TILEWISE_MODEL_FAMILY=k${family})
  target_compile_options(tilewise_${name} PRIVATE
    ${tilewise_sim_kernel_options} -fsanitize=signed-integer-overflow)
  target_link_libraries(tilewise_${name} PRIVATE tilewise_wavefront_settings)
  tilewise_sim_program(test_${name}
    tilewise_${name} tilewise_wavefront_checks tilewise_wavefront_model tilewise_wavefront_host)
endforeach()

# clang-tidy sees every family's code in any one of them.
set_target_properties(tilewise_wavefront_rdna3 tilewise_wavefront_rdna4 PROPERTIES
  EXPORT_COMPILE_COMMANDS OFF)

set(program_gfx90a test_wavefront_cdna)
set(program_gfx942 test_wavefront_cdna)
set(program_gfx1100 test_wavefront_rdna3)
set(program_gfx1201 test_wavefront_rdna4)

# Runs the tests that Catch2's `filter` selects. Further arguments are those of tilewise_sim_test.
function(tilewise_wavefront_test chip suffix filter)
  tilewise_sim_test(wavefront.${chip}${suffix} COMMAND ${program_${chip}} hip.model "${filter}"
    ENVIRONMENT TILEWISE_MODEL_CHIP=${chip} ${ARGN})
endfunction()

function(tilewise_wavefront_fault chip fault filter symptom)
  tilewise_wavefront_test(${chip} .${fault} "${filter}"
    TYPE float16 FAULT ${fault} SYMPTOM "${symptom}")
endfunction()

# The chips share one schedule, so one takes the whole suite: gfx90a, which also flushes subnormals.
# The others take the sample and the model's own tests, and bf16 takes the sample.
tilewise_wavefront_test(gfx90a "" * TYPE float16 COST 100)
foreach(chip gfx942 gfx1100 gfx1201)
  tilewise_wavefront_test(${chip} "" [sample],[model] TYPE float16 COST 50)
endforeach()
tilewise_wavefront_test(gfx942 .bf16 [sample] TYPE bfloat16)
foreach(chip gfx90a gfx942 gfx1100 gfx1201)
  tilewise_wavefront_test(${chip} .whole * EXHAUSTIVE COST 200)
endforeach()

# The common algorithm takes the sample in each layout.
function(tilewise_wavefront_common_test chip suffix filter)
  tilewise_sim_test(wavefront.${chip}.kokkos${suffix} COMMAND ${program_${chip}} kokkos.hip.model
    "${filter}" ENVIRONMENT TILEWISE_MODEL_CHIP=${chip} COST 50 ${ARGN})
endfunction()

foreach(chip gfx942 gfx1100 gfx1201)
  tilewise_wavefront_common_test(${chip} "" [sample] TYPE float16)
  tilewise_wavefront_common_test(${chip} .whole ~[model] EXHAUSTIVE)
endforeach()

foreach(chip gfx942 gfx1100 gfx1201)
  tilewise_wavefront_fault(${chip} layout [sample]~[backward] "out at batch .* expected")
  tilewise_wavefront_fault(${chip} forward.barrier1 [sample]~[backward] "reads LDS byte")
  tilewise_wavefront_fault(${chip} forward.barrier2 [sample]~[backward] "reads LDS byte")
  tilewise_wavefront_fault(${chip} backward.barrier1 [sample][backward] "reads LDS byte")
  tilewise_wavefront_fault(${chip} backward.barrier2 [sample][backward] "LDS byte .*race")
  tilewise_wavefront_fault(${chip} sink_gradient.barrier1 "*d_bias and d_sinks" "reads LDS byte")
endforeach()
