# The warp model: backends/cuda on a model of an NVIDIA GPU. It needs no CUDA.
#
#   cmake --preset warp -DTILEWISE_KERNELS=sm90 && cmake --build --preset warp && build/warp/tests/test_warp sm90.model
#
# The targets are those of conformance/target.cpp, with ".model", and Catch2's arguments may follow.
# TILEWISE_MODEL_SEED=<number> gives the warps and the copies another order.
if(TARGET tilewise_cuda)
  message(FATAL_ERROR "The warp model takes the place of CUDA, so it needs TILEWISE_CUDA=OFF")
endif()

add_library(tilewise_warp_headers INTERFACE)
target_include_directories(tilewise_warp_headers INTERFACE replacements)
target_link_libraries(tilewise_warp_headers INTERFACE tilewise_sim_settings)

# For all code that runs in a lane. Reports find source lines through frame pointers and line tables.
add_library(tilewise_warp_settings INTERFACE)
target_compile_options(tilewise_warp_settings INTERFACE
  -g1 -fno-omit-frame-pointer -fno-strict-aliasing -ffp-contract=fast -Wno-psabi)
target_link_libraries(tilewise_warp_settings INTERFACE tilewise_warp_headers)

add_library(tilewise_warp_model OBJECT
  accesses.cpp barriers.cpp copies.cpp exchange.cpp report.cpp runtime.cpp scheduler.cpp
  settings.cpp shared_memory.cpp tensor_cores.cpp tensor_map.cpp)
target_compile_options(tilewise_warp_model PRIVATE -O3 -march=native)
target_link_libraries(tilewise_warp_model PRIVATE tilewise_warp_settings)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS ${root}/backends/cuda/*.cpp)
add_library(tilewise_warp_host OBJECT ${host_sources} ${tilewise_sim_registries})
target_compile_definitions(tilewise_warp_host PRIVATE
  TILEWISE_HAS_CUDA TILEWISE_HAS_SM90 TILEWISE_HAS_SM80 TILEWISE_HAS_SM75)
target_link_libraries(tilewise_warp_host PRIVATE tilewise_warp_headers)

file(GLOB_RECURSE device_sources CONFIGURE_DEPENDS ${root}/backends/cuda/*.cu)
set_source_files_properties(${device_sources} PROPERTIES LANGUAGE CXX)
add_library(tilewise_warp_device OBJECT ${device_sources})
foreach(backend sm90 sm80 sm75)
  add_library(tilewise_${backend} OBJECT)
  tilewise_generate_kernels(${backend} cuda/${backend} cpp)
endforeach()
tilewise_generate_common_kernels(cuda cpp LAUNCHER cuda ONLY "${TILEWISE_KERNELS}"
  F64 tilewise_warp_device MATRIX tilewise_warp_device ORDINARY tilewise_warp_device)

# Compiled one by one, these files would spend half their time on the headers that they share.
set_target_properties(tilewise_warp_model PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 25)
# ci/warp takes the flags for clang-tidy from this one.
set_source_files_properties(runtime.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

set(device_targets tilewise_warp_device tilewise_sm90 tilewise_sm80 tilewise_sm75)
foreach(target IN LISTS device_targets)
  target_compile_options(${target} PRIVATE ${tilewise_sim_kernel_options} -include cuda_runtime.h)
  target_link_libraries(${target} PRIVATE tilewise_warp_settings)
endforeach()

add_library(tilewise_warp_checks OBJECT checks.cpp)
target_compile_options(tilewise_warp_checks PRIVATE -O0)
target_link_libraries(tilewise_warp_checks PRIVATE tilewise_warp_settings tilewise_test_main)

tilewise_sim_program(test_warp
  tilewise_warp_checks tilewise_warp_model tilewise_warp_host ${device_targets})

# sm90 and sm75 have schedules of their own, and take the whole suite. sm80 has sm75's main loops
# with other copies and tiles, and takes the sample. So does bf16.
foreach(target sm90 sm90.persistent sm75)
  tilewise_sim_test(warp.${target} COMMAND test_warp ${target}.model TYPE float16 COST 100)
endforeach()
foreach(target sm80 sm80.99k)
  tilewise_sim_test(warp.${target} COMMAND test_warp ${target}.model [sample] TYPE float16)
endforeach()
foreach(target sm90 sm90.persistent sm80)
  tilewise_sim_test(warp.${target}.bf16 COMMAND test_warp ${target}.model [sample] TYPE bfloat16)
endforeach()
# The common algorithm takes the sample: on matrix cores in 16 bits and split fp32, and on ordinary ones.
tilewise_sim_test(warp.kokkos COMMAND test_warp kokkos.cuda.model [sample] TYPE float16 COST 40)
tilewise_sim_test(warp.kokkos.f32 COMMAND test_warp kokkos.cuda.model [sample] TYPE float32 COST 60)
tilewise_sim_test(warp.kokkos.turing COMMAND test_warp kokkos.turing.model [sample] TYPE float16 COST 40)
foreach(target sm90 sm90.persistent sm80 sm80.99k kokkos.cuda kokkos.turing)
  tilewise_sim_test(warp.${target}.whole COMMAND test_warp ${target}.model EXHAUSTIVE COST 200)
endforeach()

# A run ends at its first failure. The serving tests are left out, since on sm90 they may start with
# the decoding kernel, which has no wgmma.
function(tilewise_warp_fault target fault symptom)
  tilewise_sim_test(warp.${target}.${fault} COMMAND test_warp ${target}.model [sample]~[serving]
    TYPE float16 FAULT ${fault} SYMPTOM "${symptom}")
endfunction()

tilewise_warp_fault(sm90.persistent layout "at batch .* expected")
tilewise_warp_fault(sm90.persistent mbarrier "in a race with a bulk copy into it")
tilewise_warp_fault(sm90.persistent wait "(asynchronous operation reads .* in a race|while a wgmma held it)")
tilewise_warp_fault(sm90.persistent fence "with no proxy fence")
tilewise_warp_fault(sm80 layout "at batch .* expected")
# An ordinary access is always made by a lane, so its report must also give its source line.
tilewise_warp_fault(sm80 barrier "in a race with .* at [a-z0-9]+/")
tilewise_warp_fault(sm80 wait "in a race with a cp.async")
tilewise_warp_fault(sm75 barrier "in a race with")
tilewise_warp_fault(kokkos.cuda barrier "in a race with")
