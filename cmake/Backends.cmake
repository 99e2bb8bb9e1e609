# How each folder of backends/ joins the library, or records why it cannot.

set(tilewise_CUDA_backends sm90 sm80 sm75)
set(tilewise_HIP_backends hip)
set(tilewise_KOKKOS_backends kokkos)

# Defines TILEWISE_HAS_<NAME> for the two files that ask, so that ccache can share every other object
# between presets.
function(tilewise_announce name)
  string(TOUPPER ${name} upper)
  set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/runtime/dispatch.cpp
    ${PROJECT_SOURCE_DIR}/backends/kokkos/backend.cpp TARGET_DIRECTORY tilewise
    APPEND PROPERTY COMPILE_DEFINITIONS TILEWISE_HAS_${upper})
endfunction()

# Links the object library tilewise_<name> into the library, and tells dispatch.cpp.
function(tilewise_add_backend name)
  target_link_libraries(tilewise_${name} PRIVATE tilewise_internal)
  target_link_libraries(tilewise PRIVATE tilewise_${name})
  tilewise_announce(${name})
  set_property(GLOBAL APPEND PROPERTY TILEWISE_BACKENDS ${name})
endfunction()

# Returns from the calling directory if the user has turned the toolchain off.
macro(tilewise_skip_if_off toolchain)
  if(NOT TILEWISE_${toolchain})
    return()
  endif()
endmacro()

# tilewise_skip_unless(<toolchain> <variable> [reason])
# Returns from the calling directory if the variable is false, and records the reason. If the user
# has turned the toolchain on, the reason is a fatal error instead.
macro(tilewise_skip_unless toolchain found)
  if(NOT ${found})
    tilewise_leave_out(${toolchain} "${ARGN}")
    return()
  endif()
endmacro()

function(tilewise_leave_out toolchain reason)
  if(NOT reason)
    set(reason "no usable ${toolchain} was found")
  endif()
  if(NOT TILEWISE_${toolchain} STREQUAL "AUTO")
    message(FATAL_ERROR "TILEWISE_${toolchain} is on, but ${reason}")
  endif()
  set_property(GLOBAL PROPERTY TILEWISE_${toolchain}_OBSTACLE "${reason}")
endfunction()

# Prints which backends the build has and why it lacks the others, and compiles those reasons into
# the library (src/runtime/left_out.hpp).
function(tilewise_report_backends)
  set(omissions "")
  set(cases "")
  foreach(toolchain CUDA HIP KOKKOS)
    get_property(reason GLOBAL PROPERTY TILEWISE_${toolchain}_OBSTACLE)
    if(NOT TILEWISE_${toolchain})
      set(reason "TILEWISE_${toolchain} is OFF")
    endif()
    if(reason)
      list(JOIN tilewise_${toolchain}_backends ", " names)
      string(REPLACE kokkos "kokkos on the CPU" names "${names}")
      string(APPEND omissions "\n  Left out ${names}: ${reason}")
      foreach(backend IN LISTS tilewise_${toolchain}_backends)
        string(APPEND cases "  if (backend == \"${backend}\") return R\"why(${reason})why\";\n")
      endforeach()
    endif()
  endforeach()
  if(NOT TILEWISE_BACKENDS)
    message(FATAL_ERROR "Tilewise needs Kokkos or a GPU toolkit, and has neither.${omissions}\n"
      "On Debian or Ubuntu: apt-get install --no-install-recommends libtrilinos-kokkos-dev")
  endif()

  list(JOIN TILEWISE_BACKENDS ", " names)
  set(report "Tilewise backends: ${names}${omissions}")
  message(NOTICE "${report}")
  if(SKBUILD AND omissions)
    # pip discards the output of a build that succeeds, so this also goes to the terminal, if any.
    execute_process(COMMAND sh -c [[printf '\n%s\n' "$0" >/dev/tty]] "${report}" ERROR_QUIET)
  endif()

  file(CONFIGURE OUTPUT left_out.cpp @ONLY CONTENT [=[
#include "runtime/left_out.hpp"

const char* tw::why_left_out([[maybe_unused]] std::string_view backend) {
@cases@  return "";
}
]=])
  target_sources(tilewise PRIVATE ${PROJECT_BINARY_DIR}/left_out.cpp)
endfunction()
