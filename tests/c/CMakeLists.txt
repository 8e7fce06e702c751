file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(ffnkit-tests ${sources})
target_link_libraries(ffnkit-tests PRIVATE ffnkit_harness)
target_include_directories(ffnkit-tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(ffnkit-tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(FFN_HAS_CUDA)
  target_sources(ffnkit-tests PRIVATE late_writer.cu)
  set_source_files_properties(late_writer.cu PROPERTIES COMPILE_OPTIONS "${ffn_code_portable}")
endif()

# One CTest test for each suite on each tier, so that what the machine cannot run is counted as skipped.
function(add_suites tiers)
  foreach(tier ${tiers})
    foreach(suite ${ARGN})
      add_test(NAME ${suite}.${tier} COMMAND ffnkit-tests --tier ${tier} ${suite})
      # Threads that spin make each small call take a whole time slice when suites share the cores.
      set_tests_properties(${suite}.${tier} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900
                                                       ENVIRONMENT OMP_WAIT_POLICY=passive)
    endforeach()
  endforeach()
endfunction()

set(cpu_tiers scalar neon avx2 avx512 avx512_bf16 amx)
set(gpu_tiers portable sm80 sm90)
add_suites("${cpu_tiers};${gpu_tiers}"
           products experts hadamard invariance numerics arguments abi properties scaling large)
add_suites("${cpu_tiers}" threads)
add_suites("${gpu_tiers}" streams)
add_suites(scalar host)

if(FFN_BENCH)
  add_test(NAME example COMMAND example-mlp)
  set_tests_properties(example PROPERTIES PASS_REGULAR_EXPRESSION "^y = -1\\.3956 7\\.0464\n$")
  add_test(NAME bench COMMAND ffnkit-bench --shape 96x64 --tokens 3 --seconds 0.01 --json)
  set_tests_properties(bench PROPERTIES PASS_REGULAR_EXPRESSION "\"correct\": true" FAIL_REGULAR_EXPRESSION "false")
  add_test(NAME bench.bad_option COMMAND ffnkit-bench --tokens 0)
  set_tests_properties(bench.bad_option PROPERTIES PASS_REGULAR_EXPRESSION "--tokens: expected counts")
endif()
