add_library(stand_in OBJECT
  attention.cpp device.cpp dispatch.cpp fused_problem.cpp graph.cpp kernels.cpp memory.cpp
  own_kernels.cpp ${PROJECT_SOURCE_DIR}/src/train/ranks/without_c10d.cpp)
headwise_configure_with_torch(stand_in)
target_include_directories(stand_in PRIVATE ..)

# The program, and the tests of the cuda device, with no libtorch_cuda.
add_executable(headwise-stand-in supplied_times.cpp)
headwise_configure_with_torch(headwise-stand-in)
target_link_libraries(headwise-stand-in PRIVATE stand_in emulator headwise_commands)
add_executable(stand_in_tests device_test.cpp launches_test.cpp profile_test.cpp)
headwise_configure_with_torch(stand_in_tests)
target_link_libraries(stand_in_tests PRIVATE stand_in emulator test_cases)
target_compile_definitions(stand_in_tests PRIVATE HEADWISE_MODELS="${PROJECT_SOURCE_DIR}/models")
set_target_properties(headwise-stand-in stand_in_tests PROPERTIES
  HEADWISE_STAND_IN ON RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
add_test(NAME stand-in COMMAND stand_in_tests --gtest_filter=*/cuda_*:StandIn*)
add_test(NAME stand-in-before-ampere
         COMMAND stand_in_tests --gtest_filter=On/FusedKernels*:On/GpuLayers*:On/Properties*/cuda_torch:On/*Muon*Cpu*)
set_property(TEST stand-in stand-in-before-ampere PROPERTY ENVIRONMENT
             XDG_CACHE_HOME=${CMAKE_CURRENT_BINARY_DIR}/no-profiles)
set_property(TEST stand-in-before-ampere APPEND PROPERTY ENVIRONMENT
             HEADWISE_STAND_IN_CAPABILITY=75)
