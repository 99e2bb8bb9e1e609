cmake_minimum_required(VERSION 3.16)
project(tilewise_kokkos_example CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
find_package(tilewise REQUIRED COMPONENTS kokkos)

add_executable(example main.cpp)
target_link_libraries(example PRIVATE Kokkos::kokkos tilewise::tilewise)
