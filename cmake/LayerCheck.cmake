# Which folder may include which. Configuring fails if a file has no row here, or breaks its row.
# A file follows the longest folder that its path starts with, and may always include its own.
cmake_policy(VERSION 3.25)
set(layers
  "os:"
  "kernel:"
  "kernel/cpu: kernel os"
  "kernel/cpu/activation: kernel kernel/cpu"
  "kernel/cpu/attention: kernel kernel/cpu"
  "kernel/cpu/dropout: kernel kernel/cpu"
  "kernel/cpu/loss: kernel kernel/cpu"
  "kernel/cpu/norm: kernel kernel/cpu"
  "kernel/cpu/product: kernel kernel/cpu"
  "kernel/cpu/rotary: kernel kernel/cpu"
  "kernel/cuda: kernel"
  "kernel/cuda/layers: kernel kernel/cuda"
  "gpu:"
  "ops: gpu kernel kernel/cpu os"
  "ops/layers: ops gpu kernel kernel/cpu/activation kernel/cpu/dropout kernel/cpu/loss\
   kernel/cpu/norm kernel/cpu/product kernel/cpu/rotary kernel/cuda/layers"
  "ops/attention: ops kernel ops/attention/backends"
  "ops/attention/backends: ops ops/attention gpu kernel kernel/cpu/attention kernel/cuda"
  "nn: io ops ops/attention ops/layers"
  "io:"
  "charts:"
  "page: io"
  "text: io"
  "recipe: io nn ops/layers text"
  "model: nn ops ops/layers recipe text"
  "data: io model recipe text"
  "formats: io model nn os recipe text"
  "train: charts data formats gpu io kernel/cpu model nn ops ops/layers os recipe text"
  "arrays: data io text"
  "bench: gpu io kernel kernel/cpu nn ops ops/attention ops/attention/backends ops/layers os train"
  "experiments: charts data formats gpu io model nn ops/attention os page recipe text train"
  "program: arrays bench charts data experiments gpu io kernel/cpu ops ops/attention/backends\
   ops/layers os text train"
  "python: experiments formats io model nn ops ops/attention page recipe text"
  "headwise.h: io nn ops/attention ops/layers page")

# Sets `layer`, and the layers that it `uses`, for a path as an #include gives it.
function(headwise_layer_of path)
  string(REGEX REPLACE "^headwise/" "" path "${path}")
  unset(layer)
  foreach(row IN LISTS layers)
    string(REGEX MATCHALL "[^: ]+" names "${row}")
    list(GET names 0 name)
    if(path MATCHES "^${name}(/|\\.h$|$)")  # a subfolder's row comes after its parent's
      set(layer ${name})
      set(uses ${names} PARENT_SCOPE)
    endif()
  endforeach()
  if(NOT layer)
    message(FATAL_ERROR "${path} is in no layer: add its folder to cmake/LayerCheck.cmake")
  endif()
  set(layer ${layer} PARENT_SCOPE)
endfunction()

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
file(GLOB_RECURSE files RELATIVE ${root} ${root}/src/*.h ${root}/src/*.cpp ${root}/include/*.h
     ${root}/src/*.cu ${root}/python/*.cpp)
list(REMOVE_ITEM files src/precompiled.h)
foreach(file IN LISTS files)
  string(REGEX REPLACE "^(src|include)/" "" path ${file})
  headwise_layer_of(${path})
  set(allowed ${uses})
  file(STRINGS ${root}/${file} includes REGEX "^#include \"[a-z]+/")
  foreach(include IN LISTS includes)
    string(REGEX REPLACE "^#include \"([^\"]+).*" "\\1" included "${include}")
    headwise_layer_of(${included})
    if(NOT layer IN_LIST allowed)
      message(SEND_ERROR "${file} may not use the ${layer} layer, but includes ${included}")
    endif()
  endforeach()
endforeach()
