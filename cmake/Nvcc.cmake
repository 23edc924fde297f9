# nvcc is called directly. With CUDA as a language of this project, every project that links it
# would have to enable that language too.
set(HEADWISE_CUDA_ARCHITECTURES "80;90" CACHE STRING
    "Compute capabilities to compile the CUDA kernel for; later GPUs compile its PTX")
set(HEADWISE_NVCC_FLAGS "" CACHE STRING "A list of further flags for nvcc")
set(HEADWISE_SPILL_BUDGET "" CACHE STRING
    "Fail if a CUDA kernel spills more bytes of a thread's registers than this")

set(headwise_nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${CMAKE_CXX_COMPILER} -std=c++20 -O3
    --threads 0 --expt-relaxed-constexpr -Xcompiler -fPIC -Xfatbin -compress-all
    ${HEADWISE_NVCC_FLAGS})
set(headwise_for_hopper -gencode=arch=compute_90a,code=sm_90a)

# Sets `flags` to those that compile for the further arguments, and keep the last one's PTX.
function(headwise_nvcc_architectures flags)
  set(last 80)
  set(each "")
  foreach(architecture IN LISTS ARGN)
    list(APPEND each -gencode=arch=compute_${architecture},code=sm_${architecture})
    set(last ${architecture})
  endforeach()
  set(${flags} ${each} -gencode=arch=compute_${last},code=compute_${last} PARENT_SCOPE)
endfunction()

# Sets `why` to what keeps nvcc from compiling the kernel, or to nothing. It tries one variant,
# since a version number does not say which host compilers and C libraries an nvcc takes.
function(headwise_try_nvcc why)
  set(${why} "" PARENT_SCOPE)
  if(NOT CUDAToolkit_NVCC_EXECUTABLE)
    set(${why} "it needs nvcc and a CUDA build of LibTorch" PARENT_SCOPE)
    return()
  endif()
  set(trial "${CUDAToolkit_VERSION};${CMAKE_CXX_COMPILER_VERSION};${headwise_nvcc}"
            ${HEADWISE_CUDA_ARCHITECTURES})
  if(trial STREQUAL HEADWISE_PASSED_NVCC_TRIAL)
    return()
  endif()
  set(source ${PROJECT_BINARY_DIR}/nvcc_trial.cu)
  file(WRITE ${source} [[
#include "kernel/cuda/backward.h"
#include "kernel/cuda/forward.h"
namespace headwise::kernel::cuda {
constexpr Variant kSmall{Element::BFloat16, 32, Options::All, 16, 32, 1};
void trial() { launch<Forward<kSmall>>(1, nullptr, Arguments{}); }
}
]])
  headwise_nvcc_architectures(architectures ${HEADWISE_CUDA_ARCHITECTURES})
  execute_process(COMMAND ${headwise_nvcc} ${architectures} -I${PROJECT_SOURCE_DIR}/src
                          -c ${source} -o ${source}.o
                  RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(status EQUAL 0)
    set(HEADWISE_PASSED_NVCC_TRIAL "${trial}" CACHE INTERNAL "")
  else()
    string(SUBSTRING "${output}" 0 1000 output)
    set(nvcc "nvcc ${CUDAToolkit_VERSION}")
    set(${why} "${nvcc} cannot compile it with ${CMAKE_CXX_COMPILER}:\n${output}" PARENT_SCOPE)
  endif()
endfunction()

set(HEADWISE_CUDA_KERNEL AUTO CACHE STRING
    "Build the CUDA kernels: ON, OFF, or AUTO for those that compile and that a GPU here can run")
set(why "HEADWISE_CUDA_KERNEL is off")
set(has_ampere ON)
if(HEADWISE_CUDA_KERNEL STREQUAL AUTO)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET)
  set(why "no GPU here has compute capability 7.5 or later")
  string(REGEX MATCH "(^|\n)([89]|[1-9][0-9])\\.[0-9]" has_ampere "${capabilities}")
  if(has_ampere OR capabilities MATCHES "(^|\n)7\\.5")
    headwise_try_nvcc(why)
  endif()
elseif(HEADWISE_CUDA_KERNEL)
  headwise_try_nvcc(why)
  if(why)
    message(FATAL_ERROR "HEADWISE_CUDA_KERNEL is on, but ${why}")
  endif()
endif()
set(headwise_has_cuda_kernel ON)
set(headwise_has_cuda_attention OFF)
if(why)
  message(STATUS "The CUDA kernels: not built, because ${why}")
  set(headwise_has_cuda_kernel OFF)
elseif(has_ampere)
  message(STATUS "The CUDA kernels: built, for compute capabilities ${HEADWISE_CUDA_ARCHITECTURES}")
  set(headwise_has_cuda_attention ON)
else()
  message(STATUS "The CUDA kernels: only the layers', since attention needs compute capability 8.0")
endif()

# Adds the object of a .cu `source` to `target`, compiled with that target's include folders and
# the further arguments, which name the architectures. A source whose tiles were chosen by timing
# them is marked TIMED, and may spill as much as it gains by.
function(headwise_compile_with_nvcc target source)
  cmake_parse_arguments(PARSE_ARGV 2 is TIMED "" "")
  cmake_path(GET source FILENAME name)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.o)
  set(folders "$<FILTER:$<TARGET_PROPERTY:${target},INCLUDE_DIRECTORIES>,EXCLUDE,^/usr/include$>")
  if(NOT HEADWISE_SPILL_BUDGET STREQUAL "" AND NOT is_TIMED)
    set(within_budget ${PROJECT_SOURCE_DIR}/scripts/spill_budget.py ${HEADWISE_SPILL_BUDGET})
  endif()
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${within_budget} ${headwise_nvcc} ${is_UNPARSED_ARGUMENTS}
            "-I$<JOIN:${folders},;-I>" -MD -MF ${object}.d
            -c ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${object}
    DEPENDS ${source}
    DEPFILE ${object}.d
    COMMENT "Compiling ${source} with nvcc"
    COMMAND_EXPAND_LISTS VERBATIM)
  target_sources(${target} PRIVATE ${object})
endfunction()
