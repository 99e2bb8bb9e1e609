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

# Kokkos's own default is a static library that is not position-independent, which cannot become
# part of a shared one. Without this trial, the build would fail only at its last link.
function(tilewise_require_pic_kokkos)
  get_target_property(type Kokkos::kokkoscore TYPE)
  if(NOT type STREQUAL STATIC_LIBRARY)
    return()
  endif()
  get_target_property(archive Kokkos::kokkoscore LOCATION)
  set(trial ${PROJECT_BINARY_DIR}/CMakeFiles/kokkos_pic)
  file(WRITE ${trial}.cpp "")
  try_compile(TILEWISE_KOKKOS_IS_PIC ${trial} ${trial}.cpp LINK_OPTIONS -shared
    LINK_LIBRARIES -Wl,--whole-archive ${archive} -Wl,--no-whole-archive OUTPUT_VARIABLE log)
  if(NOT TILEWISE_KOKKOS_IS_PIC AND log MATCHES "recompile with -fPIC")
    message(FATAL_ERROR "${archive} is not position-independent, so it cannot be linked into "
      "libtilewise.so. Rebuild Kokkos with -DCMAKE_POSITION_INDEPENDENT_CODE=ON or "
      "-DBUILD_SHARED_LIBS=ON, or build without it: -DTILEWISE_KOKKOS=OFF.")
  endif()
endfunction()

if(TILEWISE_KOKKOS AND TARGET Kokkos::kokkoscore)
  tilewise_require_pic_kokkos()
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
