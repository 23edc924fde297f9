# The CUDA kernel's source over the emulator's primitives, whose header hides the real one.
add_library(emulator OBJECT
  ../emulator/attention.cpp ../emulator/emulator.cpp ../emulator/fiber.cpp ../emulator/hopper.cpp
  ../emulator/instructions.cpp ../emulator/layers.cpp)
headwise_configure(emulator)
target_include_directories(emulator BEFORE PRIVATE ../emulator PUBLIC ..)
target_compile_definitions(emulator PRIVATE HEADWISE_HOPPER)
target_compile_options(emulator PRIVATE -Wno-unknown-pragmas $<$<CONFIG:Release>:-O2>)

add_library(cuda_cases OBJECT device_case.cpp kernel_test.cpp ../kernel/oracle.cpp)
headwise_configure(cuda_cases)
target_include_directories(cuda_cases PUBLIC ..)
target_link_libraries(cuda_cases PUBLIC GTest::gtest_main)

add_executable(cuda_emulated_tests emulated_device.cpp emulator_test.cpp)
headwise_configure(cuda_emulated_tests)
target_link_libraries(cuda_emulated_tests PRIVATE cuda_cases emulator)
add_test(NAME cuda-kernel-emulated COMMAND cuda_emulated_tests)

if(headwise_has_cuda_attention)
  add_executable(cuda_gpu_tests real_device.cpp ../emulator/instructions.cpp)
  headwise_configure(cuda_gpu_tests)
  headwise_nvcc_architectures(flags ${HEADWISE_CUDA_ARCHITECTURES})
  headwise_compile_with_nvcc(cuda_gpu_tests primitives_test.cu ${flags})
  target_link_libraries(cuda_gpu_tests PRIVATE cuda_cases headwise_cuda CUDA::cudart_static)
  add_test(NAME cuda-kernel-on-a-gpu COMMAND cuda_gpu_tests)
  set_tests_properties(cuda-kernel-on-a-gpu PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED +. 0 tests")
endif()
