# Three ways out of the build: a system install, a wheel, and an importable package in the build
# folder for the tests.

if(SKBUILD)
  # A wheel cannot hold symbolic links.
  install(FILES $<TARGET_FILE:tilewise> DESTINATION tilewise RENAME libtilewise.so)

  # It carries a shared Kokkos beside the library. Unlike a RUNPATH, an RPATH also serves the
  # libraries that Kokkos's own need.
  set_target_properties(tilewise PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)
  target_link_options(tilewise PRIVATE LINKER:--disable-new-dtags)
  install(CODE [[
    file(GET_RUNTIME_DEPENDENCIES LIBRARIES $<TARGET_FILE:tilewise> RESOLVED_DEPENDENCIES_VAR needed
      PRE_INCLUDE_REGEXES kokkos PRE_EXCLUDE_REGEXES .)
    foreach(library IN LISTS needed)
      cmake_path(GET library FILENAME soname)
      file(REAL_PATH ${library} library)
      file(INSTALL ${library} DESTINATION ${CMAKE_INSTALL_PREFIX}/tilewise RENAME ${soname})
    endforeach()
  ]])

  # Kokkos installs no licence file, but its main header opens with its notice.
  if(TARGET tilewise_kokkos)
    find_package(UsableKokkos)
    get_target_property(folders Kokkos::kokkos INTERFACE_INCLUDE_DIRECTORIES)
    find_file(TILEWISE_KOKKOS_HEADER Kokkos_Core.hpp REQUIRED
      HINTS ${folders} ${Kokkos_DIR}/../../../include ${Kokkos_DIR}/../../../include/kokkos)
    file(READ ${TILEWISE_KOKKOS_HEADER} header)
    string(REGEX MATCH "^[^#]*" notice "${header}")
    file(WRITE ${PROJECT_BINARY_DIR}/KOKKOS-NOTICE "${notice}")
    install(FILES ${PROJECT_BINARY_DIR}/KOKKOS-NOTICE DESTINATION tilewise)
  endif()
  return()
endif()

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tilewise)

install(TARGETS tilewise EXPORT tilewise)
install(DIRECTORY src/include/tilewise TYPE INCLUDE)
install(EXPORT tilewise NAMESPACE tilewise:: FILE tilewise-shared.cmake DESTINATION ${package_dir})
if(TILEWISE_STATIC)
  install(TARGETS tilewise_static EXPORT tilewise_static)
  install(EXPORT tilewise_static NAMESPACE tilewise:: FILE tilewise-static.cmake DESTINATION ${package_dir})
endif()
configure_file(cmake/tilewise-config.cmake.in tilewise-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tilewise-config.cmake cmake/FindUsableKokkos.cmake
  DESTINATION ${package_dir})
install(FILES LICENSE TYPE DOC)
write_basic_package_version_file(tilewise-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/tilewise-config-version.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH pkgconfig_to_include
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
file(CONFIGURE OUTPUT tilewise.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${pcfiledir}/@pkgconfig_to_include@

Name: tilewise
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Libs: -L${libdir} -ltilewise
Cflags: -I${includedir}
]])
install(FILES ${PROJECT_BINARY_DIR}/tilewise.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SYSTEM_NAME linux-${CMAKE_SYSTEM_PROCESSOR})
  include(CPack)

  # Unchanged files are left alone, so a rebuild does not disturb a program that is importing them.
  set(staged ${PROJECT_BINARY_DIR}/python/tilewise)
  add_custom_target(tilewise_python ALL
    COMMAND ${CMAKE_COMMAND} -E make_directory ${staged}
    COMMAND cp -ru ${PROJECT_SOURCE_DIR}/src/python/tilewise/. ${staged}
    COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:tilewise> ${staged}/libtilewise.so
    COMMENT "Staging the Python package")
endif()
