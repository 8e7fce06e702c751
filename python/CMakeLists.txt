find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
  OUTPUT_VARIABLE tvm_ffi OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_path(dlpack_include dlpack/dlpack.h PATHS ${tvm_ffi}/3rdparty/dlpack/include ${tvm_ffi}/include
          NO_DEFAULT_PATH NO_CACHE REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS native/*.c)
if(SKBUILD_SABI_COMPONENT) # a free-threaded Python has no stable ABI
  set(stable_abi USE_SABI 3.11)
endif()
python_add_library(_native MODULE WITH_SOABI ${stable_abi} ${sources})
target_include_directories(_native SYSTEM PRIVATE ${dlpack_include})
target_link_libraries(_native PRIVATE ffnkit::static)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native DESTINATION ffnkit)
