# Finds the libraries that Tessera links. The CUDA back end looks for its own.
find_package(Threads REQUIRED)
find_package(HDF5 REQUIRED COMPONENTS C)
find_package(ZLIB REQUIRED)

# Makes the imported target tessera::<library> for a library with no dependable CMake package.
function(tess_find_library library header debian_package)
  find_path(${library}_INCLUDE_DIR ${header})
  find_library(${library}_LIBRARY ${library})
  if(NOT ${library}_INCLUDE_DIR OR NOT ${library}_LIBRARY)
    message(FATAL_ERROR "lib${library} or ${header} is missing (on Debian: ${debian_package})")
  endif()
  add_library(tessera::${library} UNKNOWN IMPORTED)
  set_target_properties(tessera::${library} PROPERTIES
    IMPORTED_LOCATION ${${library}_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${${library}_INCLUDE_DIR})
endfunction()

tess_find_library(jansson jansson.h libjansson-dev)
tess_find_library(xxhash xxhash.h libxxhash-dev)

set(TESS_OFFLINE_DEPENDENCIES HDF5::HDF5 ZLIB::ZLIB tessera::jansson tessera::xxhash
                              Threads::Threads m)
if(TESSERA_READER_ONLY)
  return()
endif()

find_package(OpenMP REQUIRED COMPONENTS C)
find_package(MPI REQUIRED COMPONENTS C)
tess_find_library(dnnl dnnl.h libdnnl-dev)
set(TESS_RUNTIME_DEPENDENCIES ${TESS_OFFLINE_DEPENDENCIES} MPI::MPI_C OpenMP::OpenMP_C
                              tessera::dnnl ${CMAKE_DL_LIBS})
