add_library(headwise_kernel STATIC kernel/dispatch.cpp kernel/panel.cpp kernel/schedule.cpp)
headwise_configure(headwise_kernel)
headwise_link_privately(headwise_kernel hwy::hwy)
# Unoptimized, the kernel would make a debug build of its users unusably slow.
target_compile_options(headwise_kernel PRIVATE $<$<NOT:$<CONFIG:None>>:-O3>)
# The kernel keeps vectors in arrays, which those of no fixed size do not allow.
set(no_sizeless_vectors "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
target_compile_definitions(headwise_kernel PRIVATE ${no_sizeless_vectors})
set_target_properties(headwise_kernel PROPERTIES UNITY_BUILD OFF)
if(HEADWISE_KERNEL_ONLY)
  return()
endif()

# Its files are compiled apart, so that a program without graphs needs no CUDA symbol.
add_library(headwise_gpu STATIC gpu/graph.cpp gpu/properties.cpp)
headwise_configure(headwise_gpu)
target_link_libraries(headwise_gpu PRIVATE headwise::libtorch ${CMAKE_DL_LIBS})
set_target_properties(headwise_gpu PROPERTIES UNITY_BUILD OFF)
target_compile_options(headwise_gpu PRIVATE $<$<CONFIG:Release>:-O1>)
# CUDA graphs need the toolkit's headers, but neither nvcc nor its libraries.
if(EXISTS ${headwise_torch_root}/lib/libc10_cuda.so)
  find_package(CUDAToolkit QUIET)
endif()
if(CUDAToolkit_FOUND)
  message(STATUS "CUDA graphs: built, with CUDA Toolkit ${CUDAToolkit_VERSION}")
  target_include_directories(headwise_gpu SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(headwise_gpu PRIVATE HEADWISE_CUDA_GRAPHS)
elseif(HEADWISE_REQUIRE_CUDA_GRAPHS)
  message(FATAL_ERROR "CUDA graphs need a CUDA build of LibTorch and the CUDA Toolkit")
endif()

headwise_add_layer(ops USES gpu kernel SOURCES
  attention.cpp blocks.cpp call.cpp check.cpp flash.cpp gelu.cpp gradients.cpp layout.cpp linear.cpp
  reference.cpp rotary.cpp terms.cpp torch_backend.cpp torch_kernels.cpp torch_plan.cpp workers.cpp)
headwise_add_layer(nn USES ops SOURCES
  attention_head.cpp convert.cpp dot_product.cpp key_value_cache.cpp multi_head_attention.cpp
  multi_head_base.cpp per_head_attention.cpp projections.cpp state.cpp steps.cpp
  weight_layouts.cpp)
headwise_add_layer(io SOURCES chart.cpp files.cpp json.cpp memory.cpp safetensors.cpp)

add_library(headwise INTERFACE)
add_library(headwise::headwise ALIAS headwise)
target_link_libraries(headwise INTERFACE headwise_nn headwise_io)
if(NOT HEADWISE_BUILD_TRAINER)
  return()
endif()

headwise_add_layer(text USES io SOURCES
  bpe.cpp character_tokenizer.cpp corpus.cpp decoder.cpp pattern.cpp token_buffer.cpp
  tokenizer_file.cpp utf8_stream.cpp)
headwise_link_privately(headwise_text PCRE2::8BIT)
headwise_add_layer(model USES nn ops io SOURCES
  block.cpp hugging_face.cpp sampling.cpp transformer.cpp transformer_options.cpp)
headwise_add_layer(train USES model text nn ops gpu io SOURCES
  checkpoint.cpp cuda_graph.cpp device.cpp generated_dataset.cpp language_model.cpp metrics.cpp
  model_files.cpp optimizer.cpp recipe.cpp step.cpp text_dataset.cpp train_options.cpp trainer.cpp)
add_library(headwise::train ALIAS headwise_train)

if(NOT HEADWISE_BUILD_PROGRAM)
  return()
endif()

headwise_add_layer(bench USES train nn ops kernel io SOURCES
  attention_bench.cpp attention_case.cpp comparison.cpp contenders.cpp measure.cpp)

headwise_add_layer(arrays USES text io SOURCES cells.cpp npy.cpp number.cpp read_array.cpp table.cpp)

headwise_add_layer(inspect USES train model io SOURCES inspection.cpp page.cpp)
foreach(part css js html)
  file(READ inspect/page.${part} page_${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS inspect/page.${part})
endforeach()
file(CONFIGURE OUTPUT generated/inspect_page.inc CONTENT "R\"page(${page_html})page\"" @ONLY)
target_include_directories(headwise_inspect PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

# The tests link these same objects against a stand-in for CUDA.
add_library(headwise_cli OBJECT
  cli/attend_command.cpp cli/attention_steps.cpp cli/heat_map.cpp cli/inspect_command.cpp
  cli/bench_command.cpp cli/compare_command.cpp cli/comparison_report.cpp cli/flags.cpp
  cli/generate_command.cpp cli/main.cpp cli/progress.cpp cli/run_summary.cpp cli/table.cpp
  cli/train_command.cpp)
headwise_configure_with_torch(headwise_cli)
target_link_libraries(headwise_cli PUBLIC
  headwise_arrays headwise_bench headwise_inspect headwise_train CLI11::CLI11)
target_compile_definitions(headwise_cli PRIVATE HEADWISE_VERSION="${PROJECT_VERSION}")
set_target_properties(headwise_cli PROPERTIES UNITY_BUILD_BATCH_SIZE 0)

add_executable(headwise_program)
target_link_libraries(headwise_program PRIVATE headwise_cli)
set_target_properties(headwise_program PROPERTIES
  OUTPUT_NAME headwise RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# The program finds its recipes in ../share, here as when installed.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/headwise)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/models ${PROJECT_BINARY_DIR}/share/headwise/models SYMBOLIC)
