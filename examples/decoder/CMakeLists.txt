cmake_minimum_required(VERSION 3.22)
project(tilewise_decoder_example CXX)

# A checkout of Tilewise, or an installed one. TILEWISE_STATIC must be on in either.
if(TILEWISE_SOURCE)
  include(FetchContent)
  set(TILEWISE_STATIC ON CACHE BOOL "")
  FetchContent_Declare(tilewise SOURCE_DIR ${TILEWISE_SOURCE})
  FetchContent_MakeAvailable(tilewise)
else()
  find_package(tilewise REQUIRED COMPONENTS static)
endif()

set(CMAKE_CXX_STANDARD 17)
add_executable(decoder main.cpp)
target_link_libraries(decoder PRIVATE tilewise::tilewise)
add_executable(static_decoder main.cpp)
target_link_libraries(static_decoder PRIVATE tilewise::static)
