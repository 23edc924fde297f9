cmake_minimum_required(VERSION 3.25)
project(headwise VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Trainable multi-head attention for LibTorch")

include(CMakeDependentOption)
option(HEADWISE_BUILD_TRAINER "Build headwise::train" ${PROJECT_IS_TOP_LEVEL})
cmake_dependent_option(HEADWISE_BUILD_PROGRAM "Build the headwise program" ${PROJECT_IS_TOP_LEVEL}
                       HEADWISE_BUILD_TRAINER OFF)
cmake_dependent_option(HEADWISE_BUILD_TESTS "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL}
                       HEADWISE_BUILD_PROGRAM OFF)
option(HEADWISE_BUILD_PYTHON "Build the Python package" ${HEADWISE_BUILD_TESTS})
option(HEADWISE_INSTALL "Add install rules" ${PROJECT_IS_TOP_LEVEL})
option(HEADWISE_KERNEL_ONLY "Build only the CPU kernel and the kernels' tests, without LibTorch" OFF)
option(HEADWISE_PRECOMPILE "Precompile LibTorch's headers" ON)
option(HEADWISE_REQUIRE_CUDA_GRAPHS "Fail if CUDA graphs cannot be built" OFF)
option(HEADWISE_REQUIRE_NCCL "Fail if training on several GPUs cannot be built" OFF)
set(HEADWISE_BUNDLE "" CACHE PATH "Dependency sources from scripts/bundle, to build offline")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  include(cmake/Ccache.cmake)
  execute_process(COMMAND ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/cmake/LayerCheck.cmake
                  COMMAND_ERROR_IS_FATAL ANY)
endif()

include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)
include(cmake/C10d.cmake)
add_subdirectory(src)

if(HEADWISE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(HEADWISE_KERNEL_ONLY)
  return()
endif()

if(HEADWISE_BUILD_TESTS)
  add_subdirectory(examples)
endif()
if(HEADWISE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(HEADWISE_INSTALL)
  include(cmake/Install.cmake)
endif()
