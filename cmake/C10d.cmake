# Adds the transport between ranks to `target`: Gloo and NCCL as far as LibTorch has them and their
# headers are found. Only those headers are used; the code is LibTorch's own.
function(headwise_add_transport target)
  set(folder ${PROJECT_SOURCE_DIR}/src/train/ranks)
  set(torch ${headwise_torch_root})
  find_path(HEADWISE_GLOO_INCLUDE_DIR gloo/rendezvous/store.h
            HINTS ${torch}/include ${HEADWISE_BUNDLE}/gloo)
  find_path(HEADWISE_NCCL_INCLUDE_DIR nccl.h HINTS ${torch}/../nvidia/nccl/include)
  if(HEADWISE_GLOO_INCLUDE_DIR AND EXISTS ${torch}/include/torch/csrc/distributed/c10d)
    file(STRINGS ${torch}/lib/libtorch_cpu.so has_gloo LIMIT_COUNT 1 REGEX ProcessGroupGloo)
  endif()
  if(has_gloo AND HEADWISE_NCCL_INCLUDE_DIR AND headwise_has_cuda_headers
     AND EXISTS ${torch}/lib/libtorch_cuda.so)
    file(STRINGS ${torch}/lib/libtorch_cuda.so has_nccl LIMIT_COUNT 1 REGEX ProcessGroupNCCL)
  endif()
  if(HEADWISE_REQUIRE_NCCL AND NOT has_nccl)
    message(FATAL_ERROR "NCCL needs a LibTorch with it, CUDA Toolkit 12.4 or later, nccl.h and "
                        "Gloo's headers")
  endif()

  if(NOT has_gloo)
    message(STATUS "Training under torchrun: not built, for lack of Gloo or its headers")
    set(source ${folder}/without_c10d.cpp)
  else()
    set(source ${folder}/c10d.cpp)
    target_include_directories(${target} SYSTEM PRIVATE ${HEADWISE_GLOO_INCLUDE_DIR})
  endif()
  if(has_nccl)
    target_include_directories(${target} SYSTEM PRIVATE
                               ${HEADWISE_NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
    set_source_files_properties(${source} PROPERTIES COMPILE_DEFINITIONS HEADWISE_NCCL)
  endif()
  # It is compiled apart, so that a program with no libtorch_cuda can link the other instead.
  set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX "c10d\\.cpp$")
  set_target_properties(${target} PROPERTIES SOURCES "${sources};${source}")
endfunction()
