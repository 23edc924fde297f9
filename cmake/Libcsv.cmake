# Defines headwise::libcsv from the system's library, which has no CMake files, or from its one
# source file. Only the program uses it.
find_path(HEADWISE_LIBCSV_INCLUDE_DIR csv.h)
find_library(HEADWISE_LIBCSV_LIBRARY csv)
if(HEADWISE_LIBCSV_INCLUDE_DIR AND HEADWISE_LIBCSV_LIBRARY AND NOT HEADWISE_BUNDLE)
  add_library(headwise::libcsv UNKNOWN IMPORTED)
  set_target_properties(headwise::libcsv PROPERTIES
    IMPORTED_LOCATION ${HEADWISE_LIBCSV_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${HEADWISE_LIBCSV_INCLUDE_DIR})
  return()
endif()

enable_language(C)
headwise_fetch(libcsv rgamble/libcsv 44f79cf45e17175c2549689e2a9d2784de568456)
add_library(headwise_libcsv STATIC ${headwise_fetched}/libcsv.c)
add_library(headwise::libcsv ALIAS headwise_libcsv)
target_include_directories(headwise_libcsv SYSTEM PUBLIC ${headwise_fetched})
set_target_properties(headwise_libcsv PROPERTIES POSITION_INDEPENDENT_CODE ON)
