# The settings that all of headwise's own targets share.
function(headwise_configure target)
  target_compile_features(${target} PUBLIC cxx_std_20)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF POSITION_INDEPENDENT_CODE ON)
endfunction()

# The same for a target that includes LibTorch. All of them are compiled with equal flags, so
# that one precompiled header serves them.
function(headwise_configure_with_torch target)
  headwise_configure(${target})
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${target} PUBLIC headwise::libtorch
                        PRIVATE $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
  # Executables would get -fPIE, which cannot use a header precompiled with -fPIC.
  target_compile_options(${target} PRIVATE -fPIC)
  # The arithmetic is in LibTorch and the kernel; more optimization here only slows the build.
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  # Even with that header, each file spends seconds on LibTorch's templates; a batch does so once.
  set(batch 16)
  if(DEFINED CMAKE_UNITY_BUILD_BATCH_SIZE)
    set(batch ${CMAKE_UNITY_BUILD_BATCH_SIZE})
  endif()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${batch})
  if(HEADWISE_PRECOMPILE)
    if(target STREQUAL headwise_ops)
      target_precompile_headers(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src/precompiled.h)
    else()
      target_precompile_headers(${target} REUSE_FROM headwise_ops)
    endif()
  endif()
endfunction()

# Links a library. One built from sources goes inside `target`, so it need not be installed.
function(headwise_link_privately target library)
  get_target_property(from_system ${library} IMPORTED)
  if(from_system)
    target_link_libraries(${target} PRIVATE ${library})
    set_property(GLOBAL APPEND PROPERTY HEADWISE_LINKED_FROM_SYSTEM ${library})
  else()
    get_target_property(real ${library} ALIASED_TARGET)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${real}>)
    target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:${real}>)
  endif()
endfunction()

# Builds every source below the FOLDERS as the library headwise_NAME, which links those after USES.
function(headwise_add_library name)
  cmake_parse_arguments(PARSE_ARGV 1 library "" "" "FOLDERS;USES")
  list(TRANSFORM library_FOLDERS APPEND /*.cpp)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${library_FOLDERS})
  add_library(headwise_${name} STATIC ${sources})
  headwise_configure_with_torch(headwise_${name})
  list(TRANSFORM library_USES PREPEND headwise_)
  target_link_libraries(headwise_${name} PUBLIC ${library_USES})
endfunction()
