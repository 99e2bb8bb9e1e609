# Problems, device memory and the fp64 oracle: shared by the tests, the benchmarks and the demo.
add_library(tilewise_support STATIC array.cpp attention.cpp device.cpp oracle.cpp)
target_include_directories(tilewise_support PUBLIC ..)
target_link_libraries(tilewise_support PUBLIC tilewise::tilewise tilewise_warnings)

if(sm90 IN_LIST TILEWISE_BACKENDS)
  find_package(CUDAToolkit REQUIRED)
  target_compile_definitions(tilewise_support PRIVATE TILEWISE_HAS_CUDA)
  target_link_libraries(tilewise_support PRIVATE CUDA::cudart_static)
endif()
