# Gives `target` the file profiles.inc, which holds the profiles in profiles/ and the name of this
# build of the kernel. That name follows from the sources and nvcc, so the program and a Python
# package that was built apart from it share their profiles.
function(headwise_add_profiles target)
  set(src ${PROJECT_SOURCE_DIR}/src)
  file(GLOB sources CONFIGURE_DEPENDS ${src}/kernel/*.h ${src}/kernel/cuda/*.*
       ${src}/kernel/cuda/layers/* ${src}/ops/attention/backends/* ${src}/ops/layers/gpu_*)
  file(GLOB profiles CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/profiles/*.json)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${sources} ${profiles})

  set(build "${HEADWISE_CUDA_ARCHITECTURES};${HEADWISE_NVCC_FLAGS}")
  foreach(source IN LISTS sources)
    file(SHA1 ${source} hash)
    string(SHA1 build "${build}${hash}")
  endforeach()
  string(SUBSTRING ${build} 0 12 build)
  set(shipped "")
  foreach(profile IN LISTS profiles)
    file(READ ${profile} json)
    string(APPEND shipped "R\"json(${json})json\",")
  endforeach()
  list(LENGTH profiles count)
  file(CONFIGURE OUTPUT generated/profiles.inc @ONLY CONTENT [[
constexpr std::string_view kKernelBuild = "@build@ by nvcc @CUDAToolkit_VERSION@";
constexpr std::array<std::string_view, @count@> kShippedProfiles{@shipped@};
]])
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/generated)
endfunction()
