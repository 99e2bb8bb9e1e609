cmake_minimum_required(VERSION 3.16)
project(tilewise_c_example C)

find_package(tilewise REQUIRED)

add_executable(example main.c)
set_target_properties(example PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(example PRIVATE tilewise::tilewise)
