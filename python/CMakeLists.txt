# The package is also laid out in the build folder, where the tests import it.
set(package ${PROJECT_BINARY_DIR}/python/headwise)
add_library(headwise_python MODULE attention_operator.cpp module_operators.cpp page_operator.cpp
                                   pass_operators.cpp pattern_operators.cpp)
headwise_configure_with_torch(headwise_python)
target_link_libraries(headwise_python PRIVATE headwise::headwise)
set_target_properties(headwise_python PROPERTIES OUTPUT_NAME operators LIBRARY_OUTPUT_DIRECTORY ${package})

# Only Python's torch says whether it is a nightly or container build, as in 2.11.0a0+abc.
set(version ${headwise_torch_version})
if(EXISTS ${headwise_torch_root}/version.py)
  file(STRINGS ${headwise_torch_root}/version.py line REGEX "^__version__ = ")
  string(REGEX REPLACE "^__version__ = ['\"](.*)['\"]$" "\\1" version "${line}")
endif()
file(CONFIGURE OUTPUT ${package}/build.json
     CONTENT "{\"version\": \"${PROJECT_VERSION}\", \"torch\": \"${version}\"}\n")

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
     _headwise_launcher.py headwise/*.py headwise/py.typed)
foreach(source IN LISTS sources)
  configure_file(${source} ${package}/../${source} COPYONLY)
endforeach()

set(in_wheel COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS headwise_python DESTINATION headwise ${in_wheel})
install(FILES ${package}/build.json DESTINATION headwise ${in_wheel})
install(FILES _headwise_launcher.py DESTINATION . ${in_wheel})
set(binaries headwise_python)

if(HEADWISE_BUILD_PROGRAM)
  target_sources(headwise_python PRIVATE model_operators.cpp)
  target_link_libraries(headwise_python PRIVATE headwise_experiments)
  add_dependencies(headwise_python headwise_program)
  file(MAKE_DIRECTORY ${package}/bin)
  file(CREATE_LINK ${PROJECT_BINARY_DIR}/bin/headwise ${package}/bin/headwise SYMBOLIC)
  install(TARGETS headwise_program DESTINATION headwise/bin ${in_wheel})
  install(DIRECTORY ../models DESTINATION headwise/share/headwise ${in_wheel})
  list(APPEND binaries headwise_program)
endif()

if(HEADWISE_WHEEL)
  # Unlike a RUNPATH, an RPATH also serves the libraries' own dependencies.
  foreach(binary IN LISTS binaries)
    target_link_options(${binary} PRIVATE LINKER:--disable-new-dtags)
    set_target_properties(${binary} PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
  endforeach()
  set_target_properties(headwise_python PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
  # The system's libraries go along, each as one file, since a wheel cannot hold links.
  install(CODE [[
    file(GET_RUNTIME_DEPENDENCIES MODULES "$<TARGET_FILE:headwise_python>"
         RESOLVED_DEPENDENCIES_VAR libraries
         PRE_INCLUDE_REGEXES "^lib(csv|hwy|icu)" PRE_EXCLUDE_REGEXES ".")
    file(MAKE_DIRECTORY ${CMAKE_INSTALL_PREFIX}/headwise/lib)
    foreach(library IN LISTS libraries)
      get_filename_component(name ${library} NAME)
      file(COPY_FILE ${library} ${CMAKE_INSTALL_PREFIX}/headwise/lib/${name})
    endforeach()]] ${in_wheel})
endif()
