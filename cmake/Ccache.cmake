# Compiles through ccache where it is installed, with the settings that let it cache files
# built on a precompiled header.
find_program(HEADWISE_CCACHE ccache)
if(HEADWISE_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env
      CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
      CCACHE_DEPEND=1 CCACHE_PCH_EXTSUM=1
      ${HEADWISE_CCACHE})
endif()
