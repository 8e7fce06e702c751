# The library: ffnkit::ffnkit is shared, and ffnkit::static is the same objects in an archive.
add_library(ffnkit_dependencies INTERFACE)
target_link_libraries(ffnkit_dependencies INTERFACE Threads::Threads ${CMAKE_DL_LIBS} m)
if(FFN_HAS_CUDA)
  target_link_libraries(ffnkit_dependencies INTERFACE CUDA::cudart_static rt) # by name, to be a sysroot's
elseif(FFN_HIP)
  target_link_libraries(ffnkit_dependencies INTERFACE ffnkit_hip)
endif()

function(ffn_add_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE include src)
  target_compile_definitions(${name} PRIVATE FFN_BUILDING_SHARED)
  set(ffn_objects ${ffn_objects} $<TARGET_OBJECTS:${name}> PARENT_SCOPE)
endfunction()

# Compiles CPU kernels for one instruction set, against one vocabulary of src/cpu/simd.
macro(ffn_add_instruction_set name vocabulary sources)
  ffn_add_objects(ffnkit_${name} ${sources})
  target_compile_definitions(ffnkit_${name} PRIVATE FFN_SIMD_HEADER="cpu/simd/${vocabulary}.h")
  # Where the linker happens to put a loop can otherwise change its speed by a tenth.
  target_compile_options(ffnkit_${name} PRIVATE ${ARGN} -falign-loops=64)
endmacro()

file(GLOB host_sources CONFIGURE_DEPENDS src/core/*.c src/api/*.c src/cpu/*.c)
ffn_add_objects(ffnkit_host ${host_sources})
set_source_files_properties(src/api/info.c PROPERTIES COMPILE_DEFINITIONS
                            "FFN_BUILD_DESCRIPTION=\"${ffn_build_description}\"")

file(GLOB cpu_kernels CONFIGURE_DEPENDS src/cpu/kernels/*.c)
list(FILTER cpu_kernels EXCLUDE REGEX "short_dot\\.c$") # only for wide vectors
# GCC leaves independent chains of instructions one after another unless it is asked to weave them together. For scalar
# code that takes it far longer than it is worth.
set(weaves "$<AND:$<C_COMPILER_ID:GNU>,$<NOT:$<STREQUAL:$<TARGET_PROPERTY:NAME>,ffnkit_scalar>>>")
set_source_files_properties(src/cpu/kernels/act_and_mul.c PROPERTIES COMPILE_OPTIONS
                            "$<${weaves}:-fschedule-insns>;$<${weaves}:-fsched-pressure>")
set(quantized src/cpu/kernels/quantized)
list(APPEND cpu_kernels ${quantized}/decode.c)
ffn_add_instruction_set(scalar scalar "${cpu_kernels}")
list(APPEND cpu_kernels ${quantized}/floats.c ${quantized}/scales.c ${quantized}/unpack.c)
set(dot_kernels ${quantized}/floats.c ${quantized}/integers.c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(bf16_kernels dot.c epilogue.c outer.c panel.c prologue.c widen.c)
  list(TRANSFORM bf16_kernels PREPEND src/cpu/kernels/)
  list(APPEND cpu_kernels src/cpu/kernels/short_dot.c ${quantized}/integers.c)
  ffn_add_instruction_set(avx2 avx2 "${cpu_kernels}" ${avx2})
  ffn_add_instruction_set(avx512 avx512 "${cpu_kernels}" ${avx512})
  ffn_add_instruction_set(avx512_vnni avx512 "${dot_kernels}" ${avx512} -mavx512vnni)
  ffn_add_instruction_set(avx512_bf16 avx512_bf16 "${bf16_kernels}" ${avx512} -mavx512bf16)
  ffn_add_instruction_set(amx avx512 src/cpu/kernels/amx/tile.c ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
  if(FFN_SANITIZE AND NOT FFN_SANITIZE_ALL_KERNELS)
    foreach(name scalar avx512 avx512_vnni avx512_bf16 amx)
      get_target_property(options ffnkit_${name} COMPILE_OPTIONS)
      list(REMOVE_ITEM options ${ffn_sanitizer_options})
      set_target_properties(ffnkit_${name} PROPERTIES COMPILE_OPTIONS "${options}")
    endforeach()
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  ffn_add_instruction_set(neon neon "${cpu_kernels}")
  ffn_add_instruction_set(neon_dot neon "${dot_kernels}" -march=armv8.2-a+dotprod)
endif()

set(gpu src/gpu)
set(gpu_sources ${gpu}/backend.c ${gpu}/choice.c ${gpu}/experts/plan.c ${gpu}/hadamard/plan.c ${gpu}/portable/plan.c)
file(GLOB portable_kernels CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     ${gpu}/experts/mix.cu ${gpu}/experts/route.cu ${gpu}/experts/sort.cu ${gpu}/hadamard/portable.cu
     ${gpu}/portable/*.cu)
if(FFN_HAS_CUDA)
  # The choice of a wgmma shape is plain arithmetic, which is tested in every CUDA build.
  file(GLOB cuda_sources CONFIGURE_DEPENDS ${gpu}/runtime/cuda/*.c ${gpu}/decoding/*.c ${gpu}/direct/*.c
       ${gpu}/general/*.c ${gpu}/mma/*.c ${gpu}/packed/*.c ${gpu}/ring/*.c ${gpu}/shallow/*.c ${gpu}/thin/*.c
       ${gpu}/light/*.c ${gpu}/splits/*.c ${gpu}/wgmma/*.c ${gpu}/hadamard/powers_plan.c)
  if(NOT FFN_HAS_HOPPER)
    list(FILTER cuda_sources EXCLUDE REGEX "wgmma/.*plan\\.c$")
  endif()
  ffn_add_objects(ffnkit_gpu ${gpu_sources} ${cuda_sources})
  target_compile_definitions(ffnkit_gpu PRIVATE FFN_NVIDIA=1 FFN_HOPPER=$<BOOL:${FFN_HAS_HOPPER}>
                                                FFN_OLDEST_BUILT=${ffn_oldest_built})
  if(FFN_HAS_HOPPER)
    file(GLOB wgmma_kernels CONFIGURE_DEPENDS ${gpu}/wgmma/*.cu)
    ffn_add_device_code(ffnkit_gpu sm90 ${wgmma_kernels} ${gpu}/general/sm90.cu ${gpu}/ring/sm90.cu)
    target_sources(ffnkit_gpu PRIVATE ${gpu}/fp8/plan.c)
    ffn_add_device_code(ffnkit_gpu sm90 ${gpu}/fp8/kernel.cu ${gpu}/fp8/narrow.cu)
  endif()
  file(GLOB packed_kernels CONFIGURE_DEPENDS ${gpu}/packed/*.cu)
  ffn_add_device_code(ffnkit_gpu sm80 ${packed_kernels} ${gpu}/direct/kernel.cu ${gpu}/general/sm80.cu ${gpu}/mma/kernel.cu
                      ${gpu}/experts/sm80.cu ${gpu}/ring/sm80.cu ${gpu}/shallow/kernel.cu ${gpu}/hadamard/sm80.cu
                      ${gpu}/light/kernel.cu ${gpu}/splits/kernel.cu ${gpu}/thin/kernel.cu ${gpu}/hadamard/powers.cu)
  ffn_add_device_code(ffnkit_gpu portable ${portable_kernels})
elseif(FFN_HIP)
  ffn_add_objects(ffnkit_gpu ${gpu_sources} ${gpu}/runtime/hip/runtime.c)
  target_compile_definitions(ffnkit_gpu PRIVATE FFN_NVIDIA=0 FFN_HOPPER=0)
  ffn_add_hip_code(ffnkit_gpu ${portable_kernels})
  list(APPEND ffn_objects ${ffn_hip_objects}) # an object library passes on only what it compiled itself
else()
  ffn_add_objects(ffnkit_gpu src/gpu/absent.c)
endif()
target_link_libraries(ffnkit_gpu PRIVATE ffnkit_dependencies)

add_library(ffnkit SHARED ${ffn_objects})
add_library(ffnkit_static STATIC ${ffn_objects})
add_library(ffnkit::ffnkit ALIAS ffnkit)
add_library(ffnkit::static ALIAS ffnkit_static)
foreach(library ffnkit ffnkit_static)
  target_include_directories(${library} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${library} PRIVATE $<BUILD_INTERFACE:ffnkit_dependencies>)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME ffnkit LINKER_LANGUAGE C)
endforeach()
set_target_properties(ffnkit PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
set(stay_loaded -Wl,-z,nodelete) # after dlclose, the library's threads would still be running its code
target_link_options(ffnkit PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined ${stay_loaded})
target_link_options(ffnkit_static INTERFACE ${stay_loaded})
