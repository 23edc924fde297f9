add_executable(kernel_tests kernel/kernel_test.cpp kernel/layers_test.cpp kernel/oracle.cpp
                            kernel/sweep_test.cpp)
headwise_configure(kernel_tests)
target_include_directories(kernel_tests PRIVATE .)
target_link_libraries(kernel_tests PRIVATE headwise_kernel hwy::hwy GTest::gtest_main Threads::Threads)
target_compile_definitions(kernel_tests PRIVATE
                           $<TARGET_PROPERTY:headwise_kernel,COMPILE_DEFINITIONS>)
add_test(NAME kernel COMMAND kernel_tests)
add_subdirectory(cuda)
if(HEADWISE_KERNEL_ONLY)
  return()
endif()

add_library(test_cases OBJECT
  support/testing.cpp
  ops/arguments_test.cpp ops/known_answers_test.cpp ops/property_test.cpp ops/random_case.cpp
  ops/cuda_flash_test.cpp ops/layers_test.cpp ops/threads_test.cpp ops/torch_backend_test.cpp
  ops/amx_test.cpp ops/features_test.cpp ops/gpu_layers_test.cpp ops/patterns_test.cpp
  nn/cache_test.cpp nn/edits_test.cpp nn/module_weights_test.cpp nn/modules_test.cpp
  nn/query_key_test.cpp
  nn/transformer_layers_test.cpp nn/weights_test.cpp nn/worked_examples_test.cpp
  io/safetensors_test.cpp
  data/corpus_test.cpp data/dataset_test.cpp
  model/transformer_test.cpp
  train/cuda_graph_test.cpp train/own_model_test.cpp train/trainer_test.cpp
  recipe/recipe_test.cpp bench/bench_test.cpp arrays/read_array_test.cpp)
headwise_configure_with_torch(test_cases)
target_include_directories(test_cases PUBLIC .)
target_compile_definitions(test_cases PRIVATE HEADWISE_TESTS="${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(test_cases PUBLIC headwise_experiments GTest::gtest_main)
add_executable(library_tests)
target_link_libraries(library_tests PRIVATE test_cases)
add_test(NAME library COMMAND library_tests)

add_subdirectory(stand_in)

# What tests/python compares with real PyTorch.
add_executable(probe python/probe.cpp)
headwise_configure_with_torch(probe)
target_link_libraries(probe PRIVATE headwise::train)

add_library(fork_server MODULE python/fork_server.cpp)
headwise_configure(fork_server)
target_link_libraries(fork_server PRIVATE ${CMAKE_DL_LIBS})
