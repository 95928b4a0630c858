# Defines HetuRuntime::hetu, the C API of <hetu/hetu.h>.
if(NOT TARGET HetuRuntime::hetu)
  get_filename_component(_hetu_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(HetuRuntime::hetu SHARED IMPORTED)
  set_target_properties(HetuRuntime::hetu PROPERTIES
    IMPORTED_LOCATION "${_hetu_prefix}/lib/@SONAME@"
    IMPORTED_SONAME "@SONAME@"
    INTERFACE_INCLUDE_DIRECTORIES "${_hetu_prefix}/include")
  unset(_hetu_prefix)
endif()
