# A user's project. scripts/test-packaging copies it out of the checkout and builds it.
cmake_minimum_required(VERSION 3.25)
project(consumer CXX)

if(WITH_OWN_TORCH)
  find_package(Torch REQUIRED)
endif()

if(HEADWISE_URL)
  include(FetchContent)
  FetchContent_Declare(headwise GIT_REPOSITORY ${HEADWISE_URL} GIT_TAG origin/HEAD)
  FetchContent_MakeAvailable(headwise)
  if(TARGET headwise_program OR TARGET kernel_tests OR CMAKE_BUILD_TYPE)
    message(FATAL_ERROR "As a subproject, headwise must add only its library")
  endif()
else()
  find_package(headwise REQUIRED)
  add_executable(own_model own_model.cpp)
  target_link_libraries(own_model PRIVATE headwise::train)
endif()

add_executable(app train_one_module.cpp)
target_link_libraries(app PRIVATE headwise::headwise ${TORCH_LIBRARIES})
