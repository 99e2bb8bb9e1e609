# Problems, device memory and the fp64 oracle: shared by the tests, the benchmarks and the demo.
add_library(tilewise_support STATIC
  array.cpp attention.cpp block_mask.cpp device.cpp gradient_oracle.cpp oracle.cpp pages.cpp reference.cpp
  statistics.cpp sums.cpp)
# Most of a conformance run on the CPU is spent in these, and -O1 neither unrolls nor vectorises.
set_source_files_properties(array.cpp gradient_oracle.cpp oracle.cpp reference.cpp sums.cpp
  PROPERTIES COMPILE_OPTIONS -O3)
target_include_directories(tilewise_support PUBLIC ..)
find_package(Threads REQUIRED)
target_link_libraries(tilewise_support PUBLIC tilewise::tilewise tilewise_warnings Threads::Threads)

function(tilewise_add_driver vendor runtime)
  add_library(tilewise_driver_${vendor} OBJECT gpu_driver.cpp)
  target_include_directories(tilewise_driver_${vendor} PRIVATE ..)
  target_link_libraries(tilewise_driver_${vendor} PRIVATE tilewise_warnings ${runtime})
  target_link_libraries(tilewise_support PRIVATE tilewise_driver_${vendor})
  set_property(SOURCE device.cpp APPEND PROPERTY COMPILE_DEFINITIONS TILEWISE_HAS_${vendor})
endfunction()

if(TARGET tilewise_cuda)
  find_package(CUDAToolkit REQUIRED)
  tilewise_add_driver(CUDA CUDA::cudart_static)
endif()
if(TARGET tilewise_hip)
  tilewise_add_driver(HIP tilewise_hip_runtime)
endif()
