# nvcc is called directly. With CUDA as a language of this project, every project that links it
# would have to enable that language too.
set(HEADWISE_CUDA_ARCHITECTURES "80;90" CACHE STRING
    "Compute capabilities to compile the CUDA kernel for; later GPUs compile the last one's PTX")
set(HEADWISE_NVCC_FLAGS "" CACHE STRING "A list of further flags for nvcc")

set(has_nvcc_and_gpu OFF)
if(CUDAToolkit_NVCC_EXECUTABLE AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12)
  execute_process(COMMAND nvidia-smi -L RESULT_VARIABLE status OUTPUT_QUIET ERROR_QUIET)
  string(COMPARE EQUAL "${status}" 0 has_nvcc_and_gpu)
endif()
option(HEADWISE_CUDA_KERNEL "Build the CUDA attention kernel" ${has_nvcc_and_gpu})
if(HEADWISE_CUDA_KERNEL AND NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(FATAL_ERROR "HEADWISE_CUDA_KERNEL needs nvcc and a CUDA build of LibTorch")
endif()

# Adds the object of a .cu `source` to `target`, compiled with that target's include folders.
function(headwise_compile_with_nvcc target source)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${target}_nvcc.o)
  set(folders "$<FILTER:$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>,EXCLUDE,^/usr/include$>")
  set(codes)
  foreach(architecture IN LISTS HEADWISE_CUDA_ARCHITECTURES)
    list(APPEND codes -gencode=arch=compute_${architecture},code=sm_${architecture})
    set(ptx -gencode=arch=compute_${architecture},code=compute_${architecture})
  endforeach()
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${CMAKE_CXX_COMPILER} -std=c++20 -O3 --threads 0
            --expt-relaxed-constexpr -Xcompiler -fPIC -Xfatbin -compress-all ${codes} ${ptx}
            -Xptxas --warn-on-spills ${HEADWISE_NVCC_FLAGS}
            "-I$<JOIN:${folders},;-I>" -MD -MF ${object}.d
            -c ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${object}
    DEPENDS ${source}
    DEPFILE ${object}.d
    COMMENT "Compiling ${source} with nvcc"
    COMMAND_EXPAND_LISTS VERBATIM)
  target_sources(${target} PRIVATE ${object})
endfunction()
