# Three ways out of the build: a system install, a wheel, and an importable package in the build
# folder for the tests.

if(SKBUILD)
  # A wheel cannot hold symbolic links.
  install(FILES $<TARGET_FILE:tilewise> DESTINATION tilewise RENAME libtilewise.so)
  return()
endif()

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tilewise)

install(TARGETS tilewise EXPORT tilewise)
install(DIRECTORY src/include/tilewise TYPE INCLUDE)
install(EXPORT tilewise NAMESPACE tilewise:: FILE tilewise-config.cmake DESTINATION ${package_dir})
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
  set(staged ${PROJECT_BINARY_DIR}/python/tilewise)
  add_custom_target(tilewise_python ALL
    COMMAND ${CMAKE_COMMAND} -E copy_directory ${PROJECT_SOURCE_DIR}/src/python/tilewise ${staged}
    COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:tilewise> ${staged}/libtilewise.so
    COMMENT "Staging the Python package")
endif()
