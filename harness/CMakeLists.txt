# What the tests and the benchmark share. It reaches the library only through the public header.
file(GLOB sources CONFIGURE_DEPENDS *.c ../reference/*.c)
add_library(ffnkit_harness STATIC ${sources})
target_include_directories(ffnkit_harness PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(ffnkit_harness PUBLIC ffnkit::static ffnkit_dependencies)
target_compile_definitions(ffnkit_harness PUBLIC HAS_GPU=$<OR:$<BOOL:${FFN_HAS_CUDA}>,$<BOOL:${FFN_HIP}>>)
