# Finds the user's Kokkos, 3.4 or later, and makes Kokkos::kokkos usable.

# Without this component, Kokkos would take over the compiler of every target.
find_package(Kokkos QUIET COMPONENTS separable_compilation)
set(UsableKokkos_FOUND ${Kokkos_FOUND})

# Debian's package from Trilinos names a folder that does not exist.
if(Kokkos_FOUND AND TARGET trilinos_kokkoscore)
  set_target_properties(Kokkos::kokkos PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${Kokkos_INCLUDE_DIRS}"
    INTERFACE_LINK_LIBRARIES trilinos_kokkoscore)
endif()

if(Kokkos_ENABLE_CUDA OR Kokkos_ENABLE_HIP)
  set(UsableKokkos_GPU ON)
endif()

# A CUDA Kokkos has its targets compiled and linked by nvcc, through a launcher that ccache would
# hide from it.
function(tilewise_use_kokkos_compiler target)
  if(Kokkos_ENABLE_CUDA)
    kokkos_compilation(TARGET ${target})
    set_target_properties(${target} PROPERTIES CXX_COMPILER_LAUNCHER "")
  endif()
endfunction()

function(tilewise_link_kokkos target)
  target_link_libraries(${target} PRIVATE Kokkos::kokkos)
  tilewise_use_kokkos_compiler(${target})
endfunction()
