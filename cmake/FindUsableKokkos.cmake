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
