add_library(headwise_kernel STATIC kernel/dispatch.cpp kernel/panel.cpp kernel/schedule.cpp)
headwise_configure(headwise_kernel)
target_link_libraries(headwise_kernel PRIVATE hwy::hwy)
# The kernel keeps vectors in arrays, which those of no fixed size do not allow.
set(no_sizeless_vectors "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
target_compile_definitions(headwise_kernel PRIVATE ${no_sizeless_vectors})
set_target_properties(headwise_kernel PROPERTIES UNITY_BUILD OFF)
if(HEADWISE_KERNEL_ONLY)
  return()
endif()

headwise_add_layer(ops USES kernel SOURCES
  attention.cpp blocks.cpp call.cpp check.cpp flash.cpp gradients.cpp layout.cpp linear.cpp
  reference.cpp
  rotary.cpp terms.cpp torch_backend.cpp torch_device.cpp torch_plan.cpp workers.cpp)
headwise_add_layer(nn USES ops SOURCES
  attention_head.cpp convert.cpp dot_product.cpp key_value_cache.cpp multi_head_attention.cpp
  multi_head_base.cpp per_head_attention.cpp projections.cpp state.cpp steps.cpp
  weight_layouts.cpp)
headwise_add_layer(io SOURCES files.cpp json.cpp safetensors.cpp)

add_library(headwise INTERFACE)
add_library(headwise::headwise ALIAS headwise)
target_link_libraries(headwise INTERFACE headwise_nn headwise_io)
