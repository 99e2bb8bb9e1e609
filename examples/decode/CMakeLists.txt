cmake_minimum_required(VERSION 3.18)
set(CMAKE_CUDA_ARCHITECTURES 75 CACHE STRING "The driver compiles this for any newer card")
project(tilewise_decode_example CXX CUDA)

find_package(tilewise REQUIRED)

add_executable(example main.cu)
set_target_properties(example PROPERTIES CUDA_STANDARD 17)
target_link_libraries(example PRIVATE tilewise::tilewise)
