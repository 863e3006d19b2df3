# Ballast's library with the API of DLB: DLB::DLB, and DLB::DLB_MPI, which also wraps MPI.
get_filename_component(_dlb_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
foreach(_dlb_target DLB DLB_MPI)
  if(NOT TARGET DLB::${_dlb_target})
    string(TOLOWER ${_dlb_target} _dlb_file)
    add_library(DLB::${_dlb_target} SHARED IMPORTED)
    set_target_properties(DLB::${_dlb_target} PROPERTIES
      IMPORTED_LOCATION "${_dlb_prefix}/lib/lib${_dlb_file}.so"
      INTERFACE_INCLUDE_DIRECTORIES "${_dlb_prefix}/include")
  endif()
endforeach()
