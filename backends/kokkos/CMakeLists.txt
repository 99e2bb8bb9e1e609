if(NOT TILEWISE_KOKKOS)
  return()
endif()
find_package(UsableKokkos)
tilewise_skip_unless(KOKKOS UsableKokkos_FOUND)

set(TILEWISE_KOKKOS_DEVICE "" CACHE STRING "Fail unless the Kokkos found has this: CUDA or HIP")
if(TILEWISE_KOKKOS_DEVICE AND NOT Kokkos_ENABLE_${TILEWISE_KOKKOS_DEVICE})
  message(FATAL_ERROR "The Kokkos in ${Kokkos_DIR} has no ${TILEWISE_KOKKOS_DEVICE}. Set Kokkos_ROOT.")
endif()

# Only the launchers include Kokkos, so only they go through its GPU compiler.
set(host_kernels cpu/backward.cpp cpu/decode.cpp cpu/forward.cpp)
add_library(tilewise_kokkos OBJECT ${host_kernels})
add_library(tilewise_kokkos_launch OBJECT cpu/launch.cpp cpu/openmp_guard.cpp)
target_link_libraries(tilewise_kokkos_launch PRIVATE tilewise_internal)
target_link_libraries(tilewise PRIVATE tilewise_kokkos_launch)
tilewise_link_kokkos(tilewise_kokkos_launch)

if(UsableKokkos_GPU)
  if(Kokkos_VERSION VERSION_LESS 4.1)
    message(FATAL_ERROR "On a GPU Tilewise needs Kokkos 4.1 or later, and found ${Kokkos_VERSION}")
  endif()
  # Kokkos is built for one architecture, which has the matrix cores or does not.
  if(Kokkos_ENABLE_CUDA)
    set(vendor cuda)
    set(with_matrix_cores "AMPERE|ADA|HOPPER|BLACKWELL")
  else()
    set(vendor hip)
    set(with_matrix_cores "90A|GFX94|GFX950|GFX11|GFX120|NAVI11")
  endif()
  set(cores ORDINARY)
  if(Kokkos_ARCH MATCHES "${with_matrix_cores}")
    set(cores MATRIX)
  endif()
  target_sources(tilewise_kokkos_launch PRIVATE gpu/launcher.cpp)
  tilewise_generate_common_kernels(${vendor} cpp LAUNCHER kokkos ONLY .
    F64 tilewise_kokkos_launch ${cores} tilewise_kokkos_launch)
  tilewise_use_kokkos_compiler(tilewise)
  string(TOUPPER ${vendor} vendor)
  set_property(GLOBAL PROPERTY TILEWISE_${vendor}_LAUNCHER "")  # The vendor's own is not needed.
endif()

# These let loops with selects vectorise, and fuse multiply-adds. Results stay IEEE.
set(host_options -fno-trapping-math -fno-math-errno -ffp-contract=fast -Wno-psabi)
# Unoptimised, the GEMMs are a hundred times slower. So -O3 holds in every build type, but
# for the sanitizers, under which it only doubles the time to compile.
if(NOT TILEWISE_SANITIZE)
  list(PREPEND host_options -O3)
endif()
set_source_files_properties(${host_kernels} PROPERTIES COMPILE_OPTIONS "${host_options}")
if(TILEWISE_ONLY_SHAPE)
  target_compile_definitions(tilewise_kokkos PRIVATE TILEWISE_ONLY_SHAPE=${TILEWISE_ONLY_SHAPE})
endif()

find_package(OpenMP QUIET COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(tilewise_kokkos_launch PRIVATE OpenMP::OpenMP_CXX)
endif()

tilewise_add_backend(kokkos)
