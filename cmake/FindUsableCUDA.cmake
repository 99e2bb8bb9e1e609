# Finds an nvcc that can build Tilewise, and sets CMAKE_CUDA_COMPILER to it. Otherwise sets
# UsableCUDA_OBSTACLE to the reason, and caches nothing, so that the next run looks again.

function(tilewise_find_nvcc obstacle)
  set(oldest 12.5)
  if(CMAKE_CUDA_COMPILER)
    set(nvcc ${CMAKE_CUDA_COMPILER})
  else()
    unset(CMAKE_CUDA_COMPILER CACHE)  # check_language would trust a NOTFOUND there.
    separate_arguments(nvcc UNIX_COMMAND "$ENV{CUDACXX}")
  endif()
  if(NOT nvcc)
    unset(nvcc)
    find_program(nvcc nvcc NO_CACHE PATH_SUFFIXES bin
      HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT
      PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda /opt/cuda)
  endif()
  if(NOT nvcc)
    set(${obstacle} "no nvcc was found on PATH, in CUDA_HOME or in /usr/local/cuda; set CUDACXX"
      PARENT_SCOPE)
    return()
  endif()

  list(JOIN nvcc " " command)
  execute_process(COMMAND ${nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
    set(${obstacle} "${command} does not run as nvcc; set CUDACXX to one that does" PARENT_SCOPE)
    return()
  endif()
  set(found "${command} is CUDA ${CMAKE_MATCH_1}")
  if(CMAKE_MATCH_1 VERSION_LESS oldest)
    set(${obstacle} "${found}, older than ${oldest}; set CUDACXX to a newer nvcc" PARENT_SCOPE)
    return()
  endif()

  if(NOT CMAKE_CUDA_COMPILER)
    if("$ENV{CUDACXX}" STREQUAL "")
      set(ENV{CUDACXX} ${nvcc})
    endif()
    include(CheckLanguage)
    check_language(CUDA)
  endif()
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)
    set(${obstacle}
      "${found}, and cannot compile a test program; set CUDAHOSTCXX to a compiler that it supports"
      PARENT_SCOPE)
  endif()
endfunction()

set(UsableCUDA_OBSTACLE "")
tilewise_find_nvcc(UsableCUDA_OBSTACLE)
string(COMPARE EQUAL "${UsableCUDA_OBSTACLE}" "" UsableCUDA_FOUND)
