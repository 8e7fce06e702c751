add_library(ffnkit_timing STATIC timing.c limits_cpu.c)
target_link_libraries(ffnkit_timing PUBLIC ffnkit_harness)
if(FFN_HAS_CUDA)
  target_sources(ffnkit_timing PRIVATE limits_gpu.cu)
  target_include_directories(ffnkit_timing PRIVATE ${PROJECT_SOURCE_DIR}/src)
  set_source_files_properties(limits_gpu.cu PROPERTIES COMPILE_OPTIONS
    "${ffn_code_sm90};-gencode=arch=compute_80,code=[sm_80,compute_80];-gencode=arch=compute_75,code=sm_75")
elseif(FFN_HIP)
  ffn_add_hip_code(ffnkit_timing limits_gpu.cu)
endif()

add_executable(ffnkit-bench main.c options.c)
target_link_libraries(ffnkit-bench PRIVATE ffnkit_timing)
set_target_properties(ffnkit-bench PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
