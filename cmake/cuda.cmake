# Decides whether and for which GPUs device code is compiled, and sets ffn_build_description.
set(every_architecture 75 80 90 100 120) # each also serves the later ones of its generation
set(architectures ${CMAKE_CUDA_ARCHITECTURES})
if(NOT architectures)
  set(architectures $ENV{CUDAARCHS})
endif()
if(NOT PROJECT_IS_TOP_LEVEL AND architectures MATCHES "^(52|75)$")
  set(architectures "") # nvcc's default, which CMake gives a parent project that made no choice
endif()
set(CMAKE_CUDA_ARCHITECTURES OFF) # each file names its own

include(${CMAKE_CURRENT_LIST_DIR}/find_nvcc.cmake)
if(NOT FFN_HAS_CUDA)
  if(FFN_CUDA AND NOT FFN_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "FFN_CUDA is ${FFN_CUDA}, but ${ffn_why_no_cuda}")
  endif()
  set(ffn_build_description "without CUDA, for the CPU only, because ${ffn_why_no_cuda}")
  return()
endif()

if(architectures STREQUAL native)
  set(architectures ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
  if(NOT architectures MATCHES "^[0-9]")
    message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES is native, which needs a GPU and CMake 3.24; give a number, such as 90")
  endif()
elseif(NOT architectures OR architectures MATCHES "^all")
  set(architectures ${every_architecture})
endif()
list(TRANSFORM architectures REPLACE "[-a-z]+$" "") # as in 90a-real
list(REMOVE_DUPLICATES architectures)
list(FILTER architectures INCLUDE REGEX "^(75|[89][0-9]|[1-9][0-9][0-9])$") # a parent project may name older ones
if(NOT architectures)
  message(FATAL_ERROR "CMAKE_CUDA_ARCHITECTURES: expected compute capabilities of 75 or more, such as 80;90")
endif()
list(JOIN architectures ", sm_" listed)
string(REGEX MATCH "[0-9]+\\.[0-9]+" toolkit ${CMAKE_CUDA_COMPILER_VERSION})
set(ffn_build_description "with CUDA ${toolkit} for sm_${listed}")

find_package(CUDAToolkit REQUIRED)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY None) # linked by name, so that programs in C get it too
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_IMPLICIT_LINK_LIBRARIES "") # nothing here needs the C++ library
set(CMAKE_CUDA_LINKER_PREFERENCE_PROPAGATES OFF)
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-fmad=false;-Xfatbin=-compress-all;--threads=2>"
                    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-fno-exceptions,-fno-threadsafe-statics>")

set(FFN_HAS_HOPPER OFF)
if(90 IN_LIST architectures)
  set(FFN_HAS_HOPPER ON)
endif()
set(ffn_oldest_built 75)
if(architectures STREQUAL 90)
  set(ffn_oldest_built 90)
endif()

# Machine code for each architecture from `oldest` on, and PTX for any other. All come from one pass of the front end,
# except Hopper's: its kernels are launched to overlap, and older PTX lacks the instruction that waits.
function(ffn_code_from oldest result)
  if(ffn_oldest_built EQUAL 90)
    set(${result} "-gencode=arch=compute_90,code=[sm_90,compute_90]" PARENT_SCOPE)
    return()
  endif()
  set(codes compute_${oldest})
  foreach(architecture ${architectures})
    if(architecture GREATER_EQUAL oldest AND NOT architecture EQUAL 90)
      string(APPEND codes ,sm_${architecture})
    endif()
  endforeach()
  set(flags "-gencode=arch=compute_${oldest},code=[${codes}]")
  if(FFN_HAS_HOPPER)
    list(APPEND flags -gencode=arch=compute_90,code=sm_90)
  endif()
  set(${result} "${flags}" PARENT_SCOPE)
endfunction()

ffn_code_from(75 ffn_code_portable)
ffn_code_from(80 ffn_code_sm80)
set(ffn_code_sm90 -gencode=arch=compute_90a,code=sm_90a)

function(ffn_add_device_code target tier)
  target_sources(${target} PRIVATE ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS "${ffn_code_${tier}}")
endfunction()
