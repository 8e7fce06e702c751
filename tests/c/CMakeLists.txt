file(GLOB sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "(cuda_contexts|hopper_tiles|plain_epilogues)\\.c$")
add_executable(ffnkit-tests ${sources})
target_link_libraries(ffnkit-tests PRIVATE ffnkit_harness)
target_include_directories(ffnkit-tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
set_target_properties(ffnkit-tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
if(FFN_HAS_CUDA)
  target_sources(ffnkit-tests PRIVATE cuda_contexts.c hopper_tiles.c plain_epilogues.c late_writer.cu)
  set_source_files_properties(late_writer.cu PROPERTIES COMPILE_OPTIONS "${ffn_code_portable}")
elseif(FFN_HIP)
  ffn_add_hip_code(ffnkit-tests late_writer.cu)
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
           products blocks formats experts hadamard invariance numerics arguments abi properties scaling large process)
add_suites("${cpu_tiers}" threads)
add_suites("${gpu_tiers}" streams)
add_suites(scalar host)
# In full, plain C would take as long as all the other tiers together.
set_property(TEST products.scalar experts.scalar formats.scalar invariance.scalar APPEND
             PROPERTY ENVIRONMENT FFN_TEST_QUICK=1)
if(FFN_HAS_CUDA)
  add_suites("${gpu_tiers}" contexts)
endif()

if(FFN_BENCH)
  add_test(NAME example COMMAND example-mlp)
  set_tests_properties(example PROPERTIES PASS_REGULAR_EXPRESSION "^y = -1\\.3956 7\\.0464\n$")
  add_test(NAME example.block COMMAND example-block) # its norm gives the other's x
  set_tests_properties(example.block PROPERTIES PASS_REGULAR_EXPRESSION "^stream = 1\\.604 10\\.046\n$")
  add_test(NAME bench COMMAND ffnkit-bench --shape 96x64 --tokens 3 --seconds 0.01 --json)
  set_tests_properties(bench PROPERTIES PASS_REGULAR_EXPRESSION "\"correct\": true" 
                                        FAIL_REGULAR_EXPRESSION "\"correct\": false")
  add_test(NAME bench.shape_before_model COMMAND ffnkit-bench moe --shape 96x64 --model gpt-oss-20b --experts 4x2
                                                 --batch-invariant --tokens 3 --seconds 0.01 --device cpu --json)
  set_tests_properties(bench.shape_before_model PROPERTIES PASS_REGULAR_EXPRESSION
    "n\": 96, \"k\": 64, \"activation\": \"swiglu_oai\", \"experts\": 4, \"top_k\": 2, \"batch_invariant\": true")
  add_test(NAME bench.format COMMAND ffnkit-bench linear --shape 96x256 --format int4 --block 64 --quantize-x --tokens 3
                                     --seconds 0.01 --device cpu --json)
  # Half a byte for each weight, and two bytes for each 64.
  set_tests_properties(bench.format PROPERTIES PASS_REGULAR_EXPRESSION
    "format\": \"int4\", \"block\": .1, 64.*quantize_x\": true.*correct\": true, \"bytes\": 13056,")
  add_test(NAME bench.bad_option COMMAND ffnkit-bench --tokens 0)
  set_tests_properties(bench.bad_option PROPERTIES PASS_REGULAR_EXPRESSION "--tokens: expected counts")
endif()
