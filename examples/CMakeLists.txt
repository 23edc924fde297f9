# Each example checks its own result, so each is also a test.
foreach(example cached_decoding cross_attention data_parallel own_model train_one_module
                tutorial vision_transformer why_scale)
  add_executable(${example} ${example}.cpp)
  headwise_configure_with_torch(${example})
  target_link_libraries(${example} PRIVATE headwise::headwise)
  add_test(NAME example.${example} COMMAND ${example})
endforeach()
target_link_libraries(data_parallel PRIVATE headwise::train)
target_link_libraries(own_model PRIVATE headwise::train)
