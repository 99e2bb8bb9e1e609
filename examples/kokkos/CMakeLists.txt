cmake_minimum_required(VERSION 3.16)
project(tilewise_kokkos_example CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
find_package(Kokkos REQUIRED)
find_package(tilewise REQUIRED)
if(TARGET trilinos_kokkoscore)  # Debian's package from Trilinos names a folder that does not exist.
  set_target_properties(Kokkos::kokkos PROPERTIES INTERFACE_INCLUDE_DIRECTORIES "${Kokkos_INCLUDE_DIRS}")
endif()

add_executable(example main.cpp)
target_link_libraries(example PRIVATE Kokkos::kokkos tilewise::tilewise)
