# tilewise::static: the shared library's objects as an archive. It follows the backends, whose
# targets say what it must link.
if(NOT TILEWISE_STATIC)
  return()
endif()

add_library(tilewise_static STATIC $<TARGET_OBJECTS:tilewise>)
add_library(tilewise::static ALIAS tilewise_static)
set_target_properties(tilewise_static PROPERTIES
  OUTPUT_NAME tilewise EXPORT_NAME static LINKER_LANGUAGE CXX)
target_include_directories(tilewise_static PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/src/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
get_target_property(parts tilewise LINK_LIBRARIES)
foreach(part IN LISTS parts)
  if(TARGET ${part})
    get_target_property(type ${part} TYPE)
    if(type STREQUAL OBJECT_LIBRARY)
      target_sources(tilewise_static PRIVATE $<TARGET_OBJECTS:${part}>)
    endif()
  endif()
endforeach()

# The installed package finds these again.
set(tilewise_static_needs "")
macro(tilewise_static_links package target)
  find_package(${package} REQUIRED QUIET ${ARGN})
  target_link_libraries(tilewise_static PRIVATE ${target})
  string(JOIN " " call ${package} ${ARGN})
  string(APPEND tilewise_static_needs "  find_dependency(${call})\n")
endmacro()

tilewise_static_links(Threads Threads::Threads)
if(TARGET tilewise_cuda)
  tilewise_static_links(CUDAToolkit CUDA::cudart_static)
endif()
if(TARGET tilewise_hip)
  target_link_libraries(tilewise_static PRIVATE ${TILEWISE_HIP_LIBRARY})
endif()
if(TARGET tilewise_kokkos)
  tilewise_static_links(UsableKokkos Kokkos::kokkos)
  find_package(OpenMP QUIET COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    tilewise_static_links(OpenMP OpenMP::OpenMP_CXX COMPONENTS CXX)
  endif()
endif()
