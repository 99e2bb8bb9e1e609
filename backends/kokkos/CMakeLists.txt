if(NOT TILEWISE_KOKKOS)
  return()
endif()
find_package(UsableKokkos)
tilewise_skip_unless(KOKKOS UsableKokkos_FOUND)

add_library(tilewise_kokkos OBJECT backend.cpp host_kernels.cpp host_launch.cpp)
target_link_libraries(tilewise_kokkos PRIVATE Kokkos::kokkos)

# These let loops with selects vectorise, and fuse multiply-adds. Results stay IEEE. The -O3 holds
# in every build type, since the tile products are a hundred times slower without it.
set_source_files_properties(host_kernels.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fno-trapping-math;-fno-math-errno;-ffp-contract=fast;-Wno-psabi")

find_package(OpenMP QUIET COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(tilewise_kokkos PRIVATE OpenMP::OpenMP_CXX)
elseif(NOT Kokkos_ENABLE_THREADS)
  message(WARNING "This compiler has no OpenMP, so Tilewise will use one CPU thread")
endif()

tilewise_add_backend(kokkos)
