cmake_minimum_required(VERSION 3.16)
project(tilewise_cpp_example CXX)

# An installed Tilewise, or a checkout of it.
if(TILEWISE_SOURCE)
  add_subdirectory(${TILEWISE_SOURCE} tilewise)
else()
  find_package(tilewise REQUIRED)
endif()

add_executable(example main.cpp)
set_target_properties(example PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
target_link_libraries(example PRIVATE tilewise::tilewise)
