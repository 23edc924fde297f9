include(FetchContent)

# Sets `headwise_fetched` to the folder of a package's sources: those that scripts/bundle left in
# HEADWISE_BUNDLE/`package`, or else those of a tag or a commit.
function(headwise_fetch package repository revision)
  if(HEADWISE_BUNDLE)
    string(TOUPPER ${package} upper)
    set(FETCHCONTENT_SOURCE_DIR_${upper} ${HEADWISE_BUNDLE}/${package})
  endif()
  set(shallow ON)
  if(revision MATCHES "^[0-9a-f]+$")  # a shallow clone would not reach a commit
    set(shallow OFF)
  endif()
  # Naming a folder that has no CMakeLists.txt fetches the sources without adding them.
  FetchContent_Declare(${package} GIT_REPOSITORY https://github.com/${repository}.git
                       GIT_TAG ${revision} GIT_SHALLOW ${shallow} SOURCE_SUBDIR not-added)
  FetchContent_MakeAvailable(${package})
  string(TOLOWER ${package} lower)
  set(headwise_fetched ${${lower}_SOURCE_DIR} PARENT_SCOPE)
endfunction()

# Makes `target` available: from the system's `package`, else from the sources of a pinned tag.
# Sources that scripts/bundle left in HEADWISE_BUNDLE/`package` are used instead of either.
# Any further arguments are options of the dependency to turn off.
function(headwise_require target package least_version repository tag)
  if(TARGET ${target})
    return()
  endif()
  if(NOT HEADWISE_BUNDLE)
    find_package(${package} ${least_version} CONFIG QUIET)
    if(TARGET ${target})
      return()
    endif()
    message(STATUS "${package} ${least_version} is not installed; fetching ${tag}")
  endif()

  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)  # lets these variables set its options
  set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
  set(CMAKE_POSITION_INDEPENDENT_CODE ON)
  foreach(option BUILD_SHARED_LIBS BUILD_TESTING CMAKE_UNITY_BUILD ${ARGN})
    set(${option} OFF)
  endforeach()
  headwise_fetch(${package} ${repository} ${tag})
  string(TOLOWER ${package} lower)
  add_subdirectory(${headwise_fetched} ${FETCHCONTENT_BASE_DIR}/${lower}-build EXCLUDE_FROM_ALL SYSTEM)
endfunction()

headwise_require(hwy::hwy hwy 1.0.3 google/highway 1.0.3
                 HWY_ENABLE_CONTRIB HWY_ENABLE_EXAMPLES HWY_ENABLE_TESTS)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
if(HEADWISE_BUILD_TESTS)
  find_package(Threads REQUIRED)
  headwise_require(GTest::gtest_main GTest 1.11 google/googletest release-1.12.1
                   BUILD_GMOCK INSTALL_GTEST)
endif()
if(HEADWISE_KERNEL_ONLY)
  return()
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)
headwise_require(nlohmann_json::nlohmann_json nlohmann_json 3.11 nlohmann/json v3.11.2)

set(HEADWISE_TORCH_ROOT "" CACHE PATH "LibTorch's folder; empty to search for one")
include(${CMAKE_CURRENT_LIST_DIR}/LocateLibTorch.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/ImportLibTorch.cmake)
headwise_locate_libtorch(headwise_torch_root)
if(NOT headwise_torch_root)
  message(FATAL_ERROR "Found no LibTorch ${HEADWISE_LEAST_TORCH} or later. "
                      "Run scripts/setup, or set HEADWISE_TORCH_ROOT to one.")
endif()
headwise_libtorch_version("${headwise_torch_root}" headwise_torch_version)
message(STATUS "LibTorch ${headwise_torch_version}: ${headwise_torch_root}")
headwise_import_libtorch("${headwise_torch_root}")

if(HEADWISE_BUILD_TRAINER)
  # ICU is slow to build, and not with CMake, so the bundle holds it ready-made.
  if(HEADWISE_BUNDLE)
    set(ICU_ROOT ${PROJECT_BINARY_DIR}/icu)
    file(ARCHIVE_EXTRACT INPUT ${HEADWISE_BUNDLE}/icu.tar.xz DESTINATION ${ICU_ROOT})
  elseif(EXISTS ${headwise_torch_root}/include/unicode)  # conda-forge's, which hides the system's
    set(ICU_ROOT ${headwise_torch_root})
  endif()
  find_package(ICU 67 QUIET COMPONENTS i18n uc data)
  if(ICU_FOUND)
    include(${CMAKE_CURRENT_LIST_DIR}/Libcsv.cmake)
  elseif(HEADWISE_WHEEL)  # the package says what to install, once the program is asked for
    set(HEADWISE_BUILD_TRAINER OFF)
    set(HEADWISE_BUILD_PROGRAM OFF)
  else()
    message(FATAL_ERROR "headwise::train needs ICU 67 or later (libicu-dev in Debian). "
                        "Install it, or set HEADWISE_BUILD_TRAINER=OFF.")
  endif()
endif()
if(HEADWISE_BUILD_PROGRAM)
  headwise_require(CLI11::CLI11 CLI11 2.1 CLIUtils/CLI11 v2.1.2)
endif()

if(EXISTS ${headwise_torch_root}/lib/libc10_cuda.so)
  find_package(CUDAToolkit QUIET)
endif()
# LibTorch's CUDA headers leave members out of its classes under a toolkit before 12.4, so objects
# made with them would be smaller than the library takes them to be.
set(headwise_has_cuda_headers OFF)
if(CUDAToolkit_FOUND AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.4)
  set(headwise_has_cuda_headers ON)
endif()
include(${CMAKE_CURRENT_LIST_DIR}/Nvcc.cmake)
