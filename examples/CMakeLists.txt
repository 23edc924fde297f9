# Most examples check their own result, and so are tests. Those that store a run get a new folder.
set(self_checking cached_decoding cross_attention data_parallel own_model pairs train_one_module
                  tutorial vision_transformer why_scale)
# tests/python runs these two, which need models.
foreach(example IN LISTS self_checking ITEMS minilm speculative_decoding)
  add_executable(${example} ${example}.cpp)
  headwise_configure_with_torch(${example})
  target_link_libraries(${example} PRIVATE headwise::headwise)
endforeach()
foreach(example data_parallel minilm own_model pairs speculative_decoding)
  target_link_libraries(${example} PRIVATE headwise::train)
endforeach()
foreach(example IN LISTS self_checking)
  add_test(NAME example.${example}
           COMMAND sh -c "rm -rf runs/${example} && ./${example} runs/${example}")
endforeach()
