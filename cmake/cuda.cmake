# Finds nvcc, sets FFN_HAS_CUDA, and defines how device code is compiled.
set(FFN_HAS_CUDA OFF)
if(FFN_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    set(CMAKE_CUDA_ARCHITECTURES OFF) # each file names its own
    enable_language(CUDA)
    set(why_no_cuda "nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 12.8")
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      set(FFN_HAS_CUDA ON)
    endif()
  else()
    set(why_no_cuda "nvcc was not found")
  endif()
  if(NOT FFN_HAS_CUDA AND NOT FFN_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "FFN_CUDA is ${FFN_CUDA}, but ${why_no_cuda}")
  endif()
else()
  set(why_no_cuda "FFN_CUDA is ${FFN_CUDA}")
endif()
if(NOT FFN_HAS_CUDA)
  message(NOTICE "ffnkit: building for the CPU only, because ${why_no_cuda}")
  return()
endif()

find_package(CUDAToolkit REQUIRED)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY None) # linked by name, so that programs in C get it too
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_IMPLICIT_LINK_LIBRARIES "") # nothing here needs the C++ library
set(CMAKE_CUDA_LINKER_PREFERENCE_PROPAGATES OFF)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;-Xfatbin=-compress-all>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fno-exceptions,-fno-threadsafe-statics>")

# Machine code for the chips of each tier, and PTX for later ones. Hopper's must come from compute_90: its kernels are
# launched to overlap, and code for an older architecture would lack the instruction that waits.
set(ffn_code_sm90 -gencode=arch=compute_90a,code=sm_90a)
set(hopper -gencode=arch=compute_90,code=sm_90)
set(ffn_code_sm80 "-gencode=arch=compute_80,code=[sm_80,compute_80]" ${hopper})
set(ffn_code_portable "-gencode=arch=compute_75,code=[sm_75,sm_80,compute_75]" ${hopper})

function(ffn_add_device_code target tier)
  target_sources(${target} PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS "${ffn_code_${tier}}")
endfunction()
