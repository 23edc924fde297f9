cmake_minimum_required(VERSION 3.25)
project(headwise VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "Trainable multi-head attention for LibTorch")

option(HEADWISE_BUILD_PROGRAM "Build the trainer and the headwise program" ${PROJECT_IS_TOP_LEVEL})
option(HEADWISE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(HEADWISE_KERNEL_ONLY "Build only the SIMD kernel, which needs no LibTorch" OFF)
option(HEADWISE_PRECOMPILE "Precompile LibTorch's headers" ON)
option(HEADWISE_REQUIRE_CUDA_GRAPHS "Fail if CUDA graphs cannot be built" OFF)
set(HEADWISE_BUNDLE "" CACHE PATH "Dependency sources from scripts/bundle, to build offline")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  include(cmake/Ccache.cmake)
endif()

include(cmake/Dependencies.cmake)
include(cmake/Layers.cmake)
add_subdirectory(src)

if(HEADWISE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
  if(NOT HEADWISE_KERNEL_ONLY)
    add_subdirectory(examples)
  endif()
endif()
