# Decides which LibTorch to use. `cmake -P` on this file prints its folder, or nothing.

set(HEADWISE_LEAST_TORCH 2.11)

# Sets `out` to the version of the LibTorch in `root`, or to "" if that is not one.
function(headwise_libtorch_version root out)
  set(version "")
  set(version_file "${root}/share/cmake/Torch/TorchConfigVersion.cmake")
  if(EXISTS "${version_file}")
    file(STRINGS "${version_file}" line REGEX "set\\(PACKAGE_VERSION \"" LIMIT_COUNT 1)
    string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${line}")
  endif()
  set(${out} "${version}" PARENT_SCOPE)
endfunction()

# Sets `out` to the folder of the `torch` package that `python` would import, or to "".
function(headwise_torch_of_python python out)
  foreach(flag -B -I)  # the second sees past the isolation that pip sets up for a build
    execute_process(
      COMMAND "${python}" ${flag} -c
              "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    if(root)
      break()
    endif()
  endforeach()
  set(${out} "${root}" PARENT_SCOPE)
endfunction()

# Sets `out` to the LibTorch that the user points to; else the one in a further argument, if
# that is there; else Python's; else the one that scripts/setup installed; else "".
function(headwise_locate_libtorch out)
  set(chosen ${HEADWISE_TORCH_ROOT} $ENV{HEADWISE_TORCH_ROOT})
  if(Torch_DIR)
    list(APPEND chosen "${Torch_DIR}/../../..")
  endif()
  cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST prefixes)
  foreach(prefix IN LISTS CMAKE_PREFIX_PATH prefixes)
    foreach(root "${prefix}" "${prefix}/../..")  # the second is for torch.utils.cmake_prefix_path
      if(EXISTS "${root}/share/cmake/Torch")
        list(APPEND chosen "${root}")
      endif()
    endforeach()
  endforeach()

  if(ARGC GREATER 1 AND EXISTS "${ARGV1}/share/cmake/Torch")
    list(APPEND chosen "${ARGV1}")
  endif()

  if(chosen)
    list(GET chosen 0 root)
    get_filename_component(root "${root}" ABSOLUTE)
    headwise_libtorch_version("${root}" version)
    if(NOT version)
      message(FATAL_ERROR "${root} is not a LibTorch: it has no share/cmake/Torch")
    elseif(version VERSION_LESS HEADWISE_LEAST_TORCH)
      message(FATAL_ERROR
              "headwise needs LibTorch ${HEADWISE_LEAST_TORCH} or later; ${root} is ${version}")
    endif()
    set(${out} "${root}" PARENT_SCOPE)
    return()
  endif()

  set(cache "$ENV{HOME}/.cache")
  if(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
    set(cache "$ENV{XDG_CACHE_HOME}")
  endif()
  file(GLOB installed "${cache}/headwise/torch-*/complete")
  list(SORT installed COMPARE NATURAL ORDER DESCENDING)
  list(TRANSFORM installed REPLACE "complete$" "bin/python")
  foreach(python ${Python_EXECUTABLE} python3 ${installed})
    headwise_torch_of_python("${python}" root)
    headwise_libtorch_version("${root}" version)
    if(root AND version VERSION_GREATER_EQUAL HEADWISE_LEAST_TORCH)
      set(${out} "${root}" PARENT_SCOPE)
      return()
    endif()
  endforeach()
  set(${out} "" PARENT_SCOPE)
endfunction()

if(CMAKE_SCRIPT_MODE_FILE STREQUAL CMAKE_CURRENT_LIST_FILE)
  headwise_locate_libtorch(root)
  execute_process(COMMAND ${CMAKE_COMMAND} -E echo "${root}")
endif()
