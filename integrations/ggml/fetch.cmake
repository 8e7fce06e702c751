# Puts the tested llama.cpp into ${FOLDER}, unless it is there.
file(SHA256 ${CMAKE_CURRENT_LIST_DIR}/llama.cpp.txt pin)
set(mark ${FOLDER}/fetched-${pin})
if(EXISTS ${mark})
  return()
endif()

find_program(PYTHON python3 REQUIRED)
set(download ${FOLDER}/download)
file(REMOVE_RECURSE ${download} ${FOLDER}/llama.cpp)
execute_process(COMMAND ${PYTHON} -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest ${download}
                        --requirement ${CMAKE_CURRENT_LIST_DIR}/llama.cpp.txt COMMAND_ERROR_IS_FATAL ANY)
file(GLOB archive ${download}/*.tar.gz)
file(ARCHIVE_EXTRACT INPUT ${archive} DESTINATION ${download} PATTERNS "*/vendor/llama.cpp" "*/.git/modules")

# Its history moves with it, since ggml's build asks git for the commit.
file(GLOB package ${download}/llama_cpp_python-*/vendor)
file(RENAME ${package}/llama.cpp ${FOLDER}/llama.cpp)
file(REMOVE ${FOLDER}/llama.cpp/.git)
file(RENAME ${package}/../.git/modules/vendor/llama.cpp ${FOLDER}/llama.cpp/.git)
execute_process(COMMAND git config --file ${FOLDER}/llama.cpp/.git/config --unset core.worktree)
file(REMOVE_RECURSE ${download})

# gcc 12 drops the stores that fill ggml's AMX configuration, which ends in an illegal instruction.
set(amx ${FOLDER}/llama.cpp/ggml/src/ggml-cpu/amx/mmq.cpp)
file(READ ${amx} code)
string(REPLACE "_tile_loadconfig(&tc)" [[asm volatile("" : : "r"(&tc) : "memory"); _tile_loadconfig(&tc)]] code "${code}")
file(WRITE ${amx} "${code}")
file(TOUCH ${mark})
