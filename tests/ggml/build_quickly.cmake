# The options of a llama.cpp that is built only to be tested against, as quickly as may be. Its CPU back end is a library
# that is loaded privately, which is the harder case for ours. That also makes llama-simple load back ends.
set(CMAKE_C_COMPILER clang CACHE STRING "")
set(CMAKE_CXX_COMPILER clang++ CACHE STRING "")
set(CMAKE_BUILD_TYPE None CACHE STRING "")
set(CMAKE_C_FLAGS "-w -DNDEBUG -O1" CACHE STRING "")
set(CMAKE_CXX_FLAGS "-w -DNDEBUG" CACHE STRING "")
set(CMAKE_C_COMPILER_LAUNCHER "" CACHE STRING "")
set(GGML_BACKEND_DL ON CACHE BOOL "")
foreach(option GGML_NATIVE GGML_CCACHE GGML_CPU_REPACK GGML_LLAMAFILE LLAMA_BUILD_TOOLS LLAMA_BUILD_SERVER LLAMA_BUILD_APP)
  set(${option} OFF CACHE BOOL "")
endforeach()
set(CMAKE_PROJECT_llama.cpp_INCLUDE ${CMAKE_CURRENT_LIST_DIR}/precompile.cmake CACHE PATH "")
