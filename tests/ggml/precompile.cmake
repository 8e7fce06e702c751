# Parsing these for each file would double the time of llama.cpp's build.
cmake_language(DEFER CALL target_precompile_headers llama PRIVATE <algorithm> <random> <regex> <set> <sstream>
               ${CMAKE_SOURCE_DIR}/src/llama-model.h ${CMAKE_SOURCE_DIR}/src/llama-model-loader.h)
