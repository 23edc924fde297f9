function(headwise_check_one_libtorch root)
  if(Torch_DIR)
    file(REAL_PATH "${Torch_DIR}" theirs)
    file(REAL_PATH "${root}/share/cmake/Torch" ours)
    if(NOT theirs STREQUAL ours)
      message(FATAL_ERROR "find_package(Torch) found ${theirs}, but headwise uses the LibTorch in "
                          "${root}. Call find_package(Torch) first, so that both use one.")
    endif()
  endif()
endfunction()

# Defines headwise::libtorch from the LibTorch in `root`. The libraries are imported directly,
# because find_package(Torch) on a CUDA build demands nvcc even when nothing is compiled with it.
function(headwise_import_libtorch root)
  # The project may call find_package(Torch) later, so the two are compared once it is read.
  cmake_language(EVAL CODE "cmake_language(DEFER DIRECTORY [[${CMAKE_SOURCE_DIR}]]
                            CALL headwise_check_one_libtorch [[${root}]])")
  if(TARGET headwise::libtorch)
    return()
  endif()
  add_library(headwise::libtorch INTERFACE IMPORTED GLOBAL)
  target_include_directories(headwise::libtorch INTERFACE
                             "${root}/include" "${root}/include/torch/csrc/api/include")
  target_compile_features(headwise::libtorch INTERFACE cxx_std_20)

  # pip may build against a torch in a temporary folder, where anyone could later put libraries.
  set(rpath -rpath)
  if(HEADWISE_WHEEL)
    set(rpath -rpath-link)
  endif()
  target_link_options(headwise::libtorch INTERFACE "LINKER:${rpath},${root}/lib")

  set(prefix "${root}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}")
  set(suffix "${CMAKE_SHARED_LIBRARY_SUFFIX}")
  target_link_libraries(headwise::libtorch INTERFACE
                        "${prefix}torch_cpu${suffix}" "${prefix}c10${suffix}")
  if(EXISTS "${prefix}torch_cuda${suffix}")
    # Nothing names a symbol of this library, yet without it the GPU silently vanishes.
    set(unnamed "${prefix}torch_cuda${suffix}")
    # Some operators are compiled at their first use, by NVRTC, which looks for this library by
    # its bare name. Python loads it ahead; a program must do the same.
    file(GLOB builtins "${root}/../nvidia/*/lib/libnvrtc-builtins${suffix}.*")
    set(is_program "$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>")
    foreach(library IN LISTS builtins)
      cmake_path(GET library PARENT_PATH folder)
      list(APPEND unnamed "$<${is_program}:${library}>")
      target_link_options(headwise::libtorch INTERFACE "$<${is_program}:LINKER:${rpath},${folder}>")
    endforeach()
    set(cuda "-Wl,--push-state,--no-as-needed" ${unnamed} "-Wl,--pop-state"
             "${prefix}c10_cuda${suffix}")
    # A program with the property HEADWISE_STAND_IN brings a CUDA backend of its own.
    set(wanted "$<NOT:$<BOOL:$<TARGET_PROPERTY:HEADWISE_STAND_IN>>>")
    target_link_libraries(headwise::libtorch INTERFACE "$<${wanted}:${cuda}>")
    # The linker must check it against the wheel's own CUDA libraries, not those of a toolkit
    # that find_package(Torch) put on the search path.
    file(GLOB wheel_folders "${root}/../nvidia/*/lib")
    list(TRANSFORM wheel_folders PREPEND "LINKER:-rpath-link,")
    target_link_options(headwise::libtorch INTERFACE ${wheel_folders})
  endif()

  # at::parallel_for is a header template: without OpenMP it runs on one thread. LibTorch's own
  # copy of the runtime holds its thread pool.
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND EXISTS "${root}/lib/libgomp.so.1")
    target_compile_options(headwise::libtorch INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-fopenmp>)
    target_link_libraries(headwise::libtorch INTERFACE "${root}/lib/libgomp.so.1")
  elseif(TARGET OpenMP::OpenMP_CXX)
    target_link_libraries(headwise::libtorch INTERFACE OpenMP::OpenMP_CXX)
  endif()

  # conda-forge's build needs its own C++ runtime, which may be newer than the compiler's. Its
  # include folder also holds an iconv.h that hides the system's.
  foreach(library libstdc++.so.6 libiconv.so)
    if(EXISTS "${root}/lib/${library}")
      target_link_libraries(headwise::libtorch INTERFACE "${root}/lib/${library}")
    endif()
  endforeach()
endfunction()
