# Installed files, the CMake and pkg-config packages, and the Debian package.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/Tessera)

install(DIRECTORY include/tessera TYPE INCLUDE)
configure_file(cmake/InstallManual.cmake.in InstallManual.cmake @ONLY)
install(SCRIPT ${PROJECT_BINARY_DIR}/InstallManual.cmake)
install(TARGETS tessera EXPORT TesseraShared INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS tessera_static tessera_offline EXPORT TesseraStatic
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS tessera_float8 tessera_nf4 DESTINATION ${CMAKE_INSTALL_LIBDIR}/tessera)
install(EXPORT TesseraShared NAMESPACE Tessera:: DESTINATION ${package_dir})
install(EXPORT TesseraStatic NAMESPACE Tessera:: DESTINATION ${package_dir})

file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(tessera PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
foreach(program tessera_tool tessera-llama)
  if(TARGET ${program})
    set_target_properties(${program} PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}"
                                                INSTALL_RPATH_USE_LINK_PATH ON)
    install(TARGETS ${program})
  endif()
endforeach()

configure_package_config_file(cmake/TesseraConfig.cmake.in TesseraConfig.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(TesseraConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/TesseraConfig.cmake cmake/Dependencies.cmake
              ${PROJECT_BINARY_DIR}/TesseraConfigVersion.cmake DESTINATION ${package_dir})

# A static link needs the very libraries that the archive was built against.
set(private_libraries ${HDF5_C_LIBRARIES} ${ZLIB_LIBRARIES} ${jansson_LIBRARY} ${xxhash_LIBRARY}
    ${dnnl_LIBRARY} ${MPI_C_LIBRARIES} ${OpenMP_C_LIBRARIES} ${TESS_CUDART_LIBRARY} ${TESS_CXX_RUNTIME}
    -lpthread -ldl -lrt -lm)
foreach(library IN LISTS HDF5_C_LIBRARIES)
  if(TARGET ${library}) # as HDF5's own CMake package names it
    list(TRANSFORM private_libraries REPLACE "^${library}$" "$<TARGET_LINKER_FILE:${library}>")
  endif()
endforeach()
list(JOIN private_libraries " " private_libraries)
file(RELATIVE_PATH pc_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tessera.pc.in tessera.pc.in @ONLY)
file(GENERATE OUTPUT tessera.pc INPUT ${PROJECT_BINARY_DIR}/tessera.pc.in)
install(FILES ${PROJECT_BINARY_DIR}/tessera.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB)
  set(CPACK_PACKAGE_CONTACT "The Tessera maintainers")
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS openmpi-bin)
  include(CPack)
endif()
