file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS kernel/cpu/*.cpp)
add_library(headwise_kernel STATIC ${kernel_sources})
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
if(CUDAToolkit_FOUND)
  message(STATUS "CUDA graphs: built, with CUDA Toolkit ${CUDAToolkit_VERSION}")
  target_include_directories(headwise_gpu SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(headwise_gpu PRIVATE HEADWISE_CUDA_GRAPHS)
elseif(HEADWISE_REQUIRE_CUDA_GRAPHS)
  message(FATAL_ERROR "CUDA graphs need a CUDA build of LibTorch and the CUDA Toolkit")
endif()

add_library(headwise_cuda STATIC)
headwise_configure(headwise_cuda)
if(HEADWISE_CUDA_KERNEL)
  message(STATUS "The CUDA kernel: built, for compute capabilities ${HEADWISE_CUDA_ARCHITECTURES}")
  headwise_compile_with_nvcc(headwise_cuda kernel/cuda/attention.cu)
  set_target_properties(headwise_cuda PROPERTIES LINKER_LANGUAGE CXX)
  target_link_libraries(headwise_cuda PRIVATE CUDA::cudart_static)
else()
  target_sources(headwise_cuda PRIVATE kernel/cuda/not_built.cpp)
endif()

headwise_add_library(ops ops USES cuda gpu kernel)
headwise_add_library(io io)
headwise_add_library(nn nn USES io ops)

add_library(headwise INTERFACE)
add_library(headwise::headwise ALIAS headwise)
target_link_libraries(headwise INTERFACE headwise_nn headwise_io)
if(NOT HEADWISE_BUILD_TRAINER)
  return()
endif()

headwise_add_library(text text USES io)
headwise_link_privately(headwise_text PCRE2::8BIT)
headwise_add_library(model model USES nn)
headwise_add_library(train train USES nn io)
target_sources(headwise_train PRIVATE charts/chart.cpp)
headwise_add_library(tasks tasks USES train model text)
add_library(headwise::train ALIAS headwise_tasks)
if(NOT HEADWISE_BUILD_PROGRAM)
  return()
endif()

headwise_add_library(bench program/bench USES tasks)
headwise_add_library(arrays program/arrays USES text)
headwise_add_library(inspect inspect USES tasks)
foreach(part css js html)
  file(READ inspect/page.${part} page_${part})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS inspect/page.${part})
endforeach()
file(CONFIGURE OUTPUT generated/inspect_page.inc CONTENT "R\"page(${page_html})page\"" @ONLY)
target_include_directories(headwise_inspect PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)

# The tests link these same objects against a stand-in for CUDA.
file(GLOB program_sources CONFIGURE_DEPENDS program/*.cpp)
add_library(headwise_commands OBJECT ${program_sources})
headwise_configure_with_torch(headwise_commands)
target_link_libraries(headwise_commands PUBLIC
  headwise_arrays headwise_bench headwise_inspect CLI11::CLI11)
target_compile_definitions(headwise_commands PRIVATE HEADWISE_VERSION="${PROJECT_VERSION}")
set_target_properties(headwise_commands PROPERTIES UNITY_BUILD_BATCH_SIZE 0)

add_executable(headwise_program)
target_link_libraries(headwise_program PRIVATE headwise_commands)
set_target_properties(headwise_program PROPERTIES
  OUTPUT_NAME headwise RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# The program finds its recipes in ../share, here as when installed.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/share/headwise)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/models ${PROJECT_BINARY_DIR}/share/headwise/models SYMBOLIC)
