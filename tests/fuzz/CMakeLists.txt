# A project of its own, because it needs Clang and only the parsers. See scripts/fuzz.
cmake_minimum_required(VERSION 3.25)
project(headwise_fuzz CXX)

get_filename_component(root ${PROJECT_SOURCE_DIR}/../.. ABSOLUTE)
include(${root}/cmake/LocateLibTorch.cmake)
include(${root}/cmake/ImportLibTorch.cmake)
find_package(ICU REQUIRED COMPONENTS i18n uc)
headwise_locate_libtorch(torch_root)
headwise_import_libtorch(${torch_root})

set(parsers arrays data/table io recipe text)
list(TRANSFORM parsers REPLACE ".+" "${root}/src/\\0/*.cpp")
file(GLOB parsers ${parsers})
list(FILTER parsers EXCLUDE REGEX "table_dataset")
add_executable(parsers_fuzzer parsers_fuzzer.cpp ${parsers} ${root}/src/data/text/corpus.cpp
               ${root}/src/data/token_buffer.cpp)
set_target_properties(parsers_fuzzer PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 11)
target_include_directories(parsers_fuzzer PRIVATE ${root}/include ${root}/src)
target_link_libraries(parsers_fuzzer PRIVATE headwise::libtorch ICU::i18n ICU::uc csv)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_compile_options(parsers_fuzzer PRIVATE -O1 -g1 -D_GLIBCXX_ASSERTIONS ${sanitizers})
target_link_options(parsers_fuzzer PRIVATE ${sanitizers})
