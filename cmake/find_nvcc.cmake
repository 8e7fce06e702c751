# Enables the CUDA language and sets FFN_HAS_CUDA, or else says why not in ffn_why_no_cuda.
set(FFN_HAS_CUDA OFF)
if(NOT FFN_CUDA)
  set(ffn_why_no_cuda "FFN_CUDA was ${FFN_CUDA}")
  return()
endif()

if(NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE) # a toolkit may have been installed since the last try
  if("$ENV{CUDACXX}" STREQUAL "")
    find_program(nvcc nvcc NO_CACHE PATH_SUFFIXES bin
                 HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
                 PATHS /usr/local/cuda /opt/cuda)
    if(NOT nvcc)
      set(ffn_why_no_cuda "nvcc was not found through CUDACXX, CUDA_HOME, CUDA_PATH, PATH or /usr/local/cuda")
      return()
    endif()
    set(ENV{CUDACXX} ${nvcc})
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(ffn_why_no_cuda "$ENV{CUDACXX} could not compile a test program, perhaps for want of a C++ compiler that it supports")
    return()
  endif()
endif()

enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  set(ffn_why_no_cuda "nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 12.8")
  return()
endif()
set(FFN_HAS_CUDA ON)
