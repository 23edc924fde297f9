# The package is also laid out in the build folder, where the tests import it.
set(package ${PROJECT_BINARY_DIR}/python/headwise)
add_library(headwise_python MODULE attention_operator.cpp module_operators.cpp page_operator.cpp
                                   pass_operators.cpp)
headwise_configure_with_torch(headwise_python)
target_link_libraries(headwise_python PRIVATE headwise::headwise)
set_target_properties(headwise_python PROPERTIES OUTPUT_NAME operators LIBRARY_OUTPUT_DIRECTORY ${package})

# Only Python's torch says whether it is a nightly or container build, as in 2.11.0a0+abc.
set(version ${headwise_torch_version})
if(EXISTS ${headwise_torch_root}/version.py)
  file(STRINGS ${headwise_torch_root}/version.py line REGEX "^__version__ = ")
  string(REGEX REPLACE "^__version__ = ['\"](.*)['\"]$" "\\1" version "${line}")
endif()
file(CONFIGURE OUTPUT ${package}/torch_version.txt CONTENT "${version}\n")

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/headwise headwise/*.py headwise/py.typed)
foreach(source IN LISTS sources)
  configure_file(headwise/${source} ${package}/${source} COPYONLY)
endforeach()

install(TARGETS headwise_python DESTINATION headwise COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${package}/torch_version.txt DESTINATION headwise COMPONENT python EXCLUDE_FROM_ALL)
