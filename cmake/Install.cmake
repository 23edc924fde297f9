include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(layers kernel cuda gpu ops nn io page)
if(HEADWISE_BUILD_TRAINER)
  list(APPEND layers model data train)
endif()
foreach(layer IN LISTS layers)
  set_target_properties(headwise_${layer} PROPERTIES EXPORT_NAME detail_${layer})
  if(layer STREQUAL train)
    set_target_properties(headwise_train PROPERTIES EXPORT_NAME train)
  endif()
  install(TARGETS headwise_${layer} EXPORT headwise INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
endforeach()
install(TARGETS headwise EXPORT headwise)
install(DIRECTORY include/headwise TYPE INCLUDE)
install(FILES CHANGELOG.md LICENSE README.md TYPE DOC)
if(HEADWISE_BUILD_PROGRAM)
  install(TARGETS headwise_program)
  install(DIRECTORY models DESTINATION share/headwise)
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/headwise)
get_property(headwise_linked_from_system GLOBAL PROPERTY HEADWISE_LINKED_FROM_SYSTEM)
configure_file(cmake/headwiseConfig.cmake.in headwiseConfig.cmake @ONLY)
# Programs written for one release keep working with all later ones.
write_basic_package_version_file(headwiseConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT headwise NAMESPACE headwise:: FILE headwiseTargets.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/headwiseConfig.cmake
              ${PROJECT_BINARY_DIR}/headwiseConfigVersion.cmake
              cmake/ImportLibTorch.cmake cmake/LocateLibTorch.cmake
        DESTINATION ${package_dir})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME
      headwise-${PROJECT_VERSION}-torch${headwise_torch_version}-${CMAKE_SYSTEM_PROCESSOR})
  include(CPack)
endif()
