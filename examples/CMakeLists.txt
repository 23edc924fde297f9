# Each example checks its own result, so each is also a test. Those that store a run get a new folder.
foreach(example cached_decoding cross_attention data_parallel own_model pairs train_one_module
                tutorial vision_transformer why_scale)
  add_executable(${example} ${example}.cpp)
  headwise_configure_with_torch(${example})
  target_link_libraries(${example} PRIVATE headwise::headwise)
  add_test(NAME example.${example}
           COMMAND sh -c "rm -rf runs/${example} && ./${example} runs/${example}")
endforeach()
foreach(example data_parallel own_model pairs)
  target_link_libraries(${example} PRIVATE headwise::train)
endforeach()
