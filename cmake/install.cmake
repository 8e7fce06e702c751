# Installs both libraries, the header, a CMake package and a pkg-config file. The installed tree may be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# What a program must add to link the archive. These are flags and paths, not targets, so that it need not enable C
# or find the CUDA toolkit itself.
set(static_needs pthread ${CMAKE_DL_LIBS} m)
if(FFN_HAS_CUDA)
  get_target_property(cudart CUDA::cudart_static IMPORTED_LOCATION)
  list(PREPEND static_needs ${cudart} rt)
elseif(FFN_HIP)
  list(PREPEND static_needs ${FFN_HIP_LIBRARY})
endif()
list(REMOVE_DUPLICATES static_needs)
list(TRANSFORM static_needs PREPEND -l REGEX "^[^/]")
foreach(need ${static_needs})
  target_link_libraries(ffnkit_static INTERFACE $<INSTALL_INTERFACE:${need}>)
endforeach()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/ffnkit)
set_target_properties(ffnkit_static PROPERTIES EXPORT_NAME static)
install(TARGETS ffnkit ffnkit_static EXPORT ffnkit INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES include/ffnkit.h TYPE INCLUDE)
install(EXPORT ffnkit NAMESPACE ffnkit:: FILE ffnkitConfig.cmake DESTINATION ${package_folder})
write_basic_package_version_file(ffnkitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/ffnkitConfigVersion.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH library_to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
list(JOIN static_needs " " static_flags)
string(APPEND static_flags " ${stay_loaded}")
file(CONFIGURE OUTPUT ffnkit.pc @ONLY CONTENT [[
libdir=${pcfiledir}/..
includedir=${libdir}/@library_to_include@

Name: ffnkit
Description: Fast kernels for the feed-forward layer of language models
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lffnkit
Libs.private: @static_flags@
]])
install(FILES ${PROJECT_BINARY_DIR}/ffnkit.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
