# The conformance suite on a model of an NVIDIA GPU. The program is the library's runtime and the
# whole of backends/cuda, compiled for the CPU with replacements/ ahead on the include path. It needs
# no CUDA.
#
#   cmake --preset warp -DTILEWISE_KERNELS=sm90 && cmake --build --preset warp && build/warp/tests/test_warp sm90.model
#
# The targets are sm90.model, sm80.model, sm80.99k.model and sm75.model, and Catch2's arguments may
# follow. TILEWISE_MODEL_SEED=<number> gives the warps and the copies another order.
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(FATAL_ERROR "The warp model's fibers are written for Linux on x86-64")
endif()
if(TARGET tilewise_cuda)
  message(FATAL_ERROR "The warp model takes the place of CUDA, so it needs TILEWISE_CUDA=OFF")
endif()

set(root ${PROJECT_SOURCE_DIR})

add_library(tilewise_warp_headers INTERFACE)
target_include_directories(tilewise_warp_headers INTERFACE replacements .. ${root}/src/include)
target_link_libraries(tilewise_warp_headers INTERFACE tilewise_internal)

# For all that runs as a lane. A report finds its place from frame pointers and line tables.
add_library(tilewise_warp_settings INTERFACE)
target_compile_options(tilewise_warp_settings INTERFACE
  -g1 -fno-omit-frame-pointer -fno-strict-aliasing -ffp-contract=fast -Wno-psabi)
target_link_libraries(tilewise_warp_settings INTERFACE tilewise_warp_headers)

add_library(tilewise_warp_model OBJECT
  accesses.cpp barriers.cpp copies.cpp exchange.cpp report.cpp runtime.cpp scheduler.cpp
  settings.cpp shared_memory.cpp tensor_cores.cpp tensor_map.cpp ../wavefront/fibers.cpp)
# The switch between fibers returns to another stack, which a shadow stack would forbid.
target_compile_options(tilewise_warp_model PRIVATE -O3 -march=native -fcf-protection=none)
target_link_libraries(tilewise_warp_model PRIVATE tilewise_warp_settings)

# With the library's other objects, these make the model its only backend.
file(GLOB host_sources CONFIGURE_DEPENDS ${root}/backends/cuda/*/*.cpp)
add_library(tilewise_warp_host OBJECT
  ${host_sources} ${root}/src/runtime/dispatch.cpp ${root}/tests/support/device.cpp)
target_compile_definitions(tilewise_warp_host PRIVATE
  TILEWISE_HAS_CUDA TILEWISE_HAS_SM90 TILEWISE_HAS_SM80 TILEWISE_HAS_SM75)
target_link_libraries(tilewise_warp_host PRIVATE tilewise_warp_headers)

file(GLOB device_sources CONFIGURE_DEPENDS ${root}/backends/cuda/*/*.cu)
set_source_files_properties(${device_sources} PROPERTIES LANGUAGE CXX)
add_library(tilewise_warp_device OBJECT ${device_sources})
foreach(backend sm90 sm80 sm75)
  add_library(tilewise_${backend} OBJECT)
  tilewise_generate_kernels(${backend} cuda/${backend} cpp)
endforeach()

# Taken one by one, these files would spend half their time on the headers that they share.
set_target_properties(tilewise_warp_model tilewise_sm90 tilewise_sm80 tilewise_sm75 PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 25)
# ci/warp takes the flags for clang-tidy from this one.
set_source_files_properties(runtime.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# ASan bounds the kernels' plain accesses to global and shared memory. Their stacks are registers.
set(device_targets tilewise_warp_device tilewise_sm90 tilewise_sm80 tilewise_sm75)
foreach(target IN LISTS device_targets)
  target_compile_options(${target} PRIVATE -O1 -march=x86-64-v3 -include cuda_runtime.h
    -fsanitize=address,alignment --param=asan-stack=0 -fno-sanitize-recover=all
    -Wno-maybe-uninitialized -Wno-unknown-pragmas)
  target_link_libraries(${target} PRIVATE tilewise_warp_settings)
endforeach()

add_library(tilewise_warp_checks OBJECT checks.cpp)
target_compile_options(tilewise_warp_checks PRIVATE -O0)
target_link_libraries(tilewise_warp_checks PRIVATE tilewise_warp_settings tilewise_test_main)

add_executable(test_warp
  $<TARGET_OBJECTS:tilewise_warp_checks> $<TARGET_OBJECTS:tilewise_conformance>
  $<TARGET_OBJECTS:tilewise_test_main> $<FILTER:$<TARGET_OBJECTS:tilewise>,EXCLUDE,dispatch>
  $<FILTER:$<TARGET_OBJECTS:tilewise_support>,EXCLUDE,/device[.]cpp>)
target_link_libraries(test_warp PRIVATE
  tilewise_warp_model tilewise_warp_host ${device_targets} Catch2::Catch2)
target_link_options(test_warp PRIVATE -fsanitize=address,undefined)
set_target_properties(test_warp PROPERTIES
  LINKER_LANGUAGE CXX RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

function(tilewise_warp_test name label)
  add_test(NAME warp.${name} COMMAND test_warp ${ARGN})
  set_tests_properties(warp.${name} PROPERTIES LABELS ${label} TIMEOUT 900)
endfunction()

foreach(target sm90 sm75)
  tilewise_warp_test(${target} warp ${target}.model)
  set_tests_properties(warp.${target} PROPERTIES COST 100)
endforeach()
foreach(target sm80 sm80.99k)
  tilewise_warp_test(${target} warp ${target}.model [sample])
  tilewise_warp_test(${target}.rest warp-rest ${target}.model ~[sample]~[model])
endforeach()

# Each fault must fail the suite, and for the right reason.
function(tilewise_warp_fault target fault symptom)
  tilewise_warp_test(${target}.${fault} warp ${target}.model [sample] --abort)
  string(REPLACE " " "[ \n]+" symptom "${symptom}")  # Catch2 wraps its lines.
  set_tests_properties(warp.${target}.${fault} PROPERTIES
    ENVIRONMENT TILEWISE_MODEL_FAULT=${fault} PASS_REGULAR_EXPRESSION "FAILED:.*${symptom}")
endfunction()

tilewise_warp_fault(sm90 layout "at batch .* expected")
tilewise_warp_fault(sm90 mbarrier "in a race with a bulk copy into it at sm90")
tilewise_warp_fault(sm90 wait "an asynchronous operation reads .* in a race")
tilewise_warp_fault(sm90 fence "with no proxy fence")
tilewise_warp_fault(sm80 layout "at batch .* expected")
tilewise_warp_fault(sm80 barrier "in a race with")
tilewise_warp_fault(sm80 wait "in a race with a cp.async")
tilewise_warp_fault(sm75 barrier "in a race with")
