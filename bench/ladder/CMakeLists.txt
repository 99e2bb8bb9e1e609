# The rungs that the library does not ship. rungs.py finds them beside the Python package.
enable_language(CUDA)
tilewise_configure_cuda()
find_package(CUDAToolkit REQUIRED)

add_library(tilewise_ladder MODULE loop_order.cu unswizzled.cu)
target_link_libraries(tilewise_ladder PRIVATE tilewise_internal CUDA::cudart_static)
target_compile_options(tilewise_ladder PRIVATE --generate-code=arch=compute_75,code=compute_75)
set_target_properties(tilewise_ladder PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python)
