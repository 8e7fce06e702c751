# A user's project, in C or in C++ alone.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES ${LANGUAGE})
if(FFNKIT_SOURCE)
  add_subdirectory(${FFNKIT_SOURCE} ffnkit)
else()
  find_package(ffnkit 0.1 REQUIRED)
endif()

set(source $<IF:$<STREQUAL:${LANGUAGE},C>,mlp.c,mlp.cpp>)
add_executable(shared ${source})
add_executable(static ${source})
target_link_libraries(shared PRIVATE ffnkit::ffnkit)
target_link_libraries(static PRIVATE ffnkit::static)
