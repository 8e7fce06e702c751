# Finds hipcc and the HIP runtime, and defines how device code is compiled for AMD GPUs.
if(FFN_CUDA AND NOT FFN_CUDA STREQUAL AUTO)
  message(FATAL_ERROR "FFN_CUDA and FFN_HIP are both on, but one build serves one vendor's GPUs")
endif()
set(FFN_HAS_CUDA OFF)
list(JOIN FFN_HIP_ARCHITECTURES ", " listed)
set(ffn_build_description "with HIP for ${listed}")
set(rocm HINTS ENV ROCM_PATH PATHS /opt/rocm)
find_program(FFN_HIPCC hipcc ${rocm} PATH_SUFFIXES bin)
find_library(FFN_HIP_LIBRARY amdhip64 ${rocm} PATH_SUFFIXES lib)
find_path(FFN_HIP_INCLUDE hip/hip_runtime_api.h ${rocm} PATH_SUFFIXES include)
if(NOT (FFN_HIPCC AND FFN_HIP_LIBRARY AND FFN_HIP_INCLUDE))
  message(FATAL_ERROR "FFN_HIP is on, but hipcc or the HIP runtime was not found. Set ROCM_PATH, or on Debian "
                      "install hipcc, libamdhip64-dev and rocm-device-libs.")
endif()

add_library(ffnkit_hip INTERFACE)
target_include_directories(ffnkit_hip SYSTEM INTERFACE ${FFN_HIP_INCLUDE})
target_compile_options(ffnkit_hip INTERFACE -idirafter${FFN_HIP_INCLUDE}) # CMake omits /usr/include, which a sysroot hides
target_compile_definitions(ffnkit_hip INTERFACE __HIP_PLATFORM_AMD__)
target_link_libraries(ffnkit_hip INTERFACE ${FFN_HIP_LIBRARY})

# Adds the sources' objects to the target, and leaves their list in ffn_hip_objects. CMake's own HIP language refuses hipcc.
function(ffn_add_hip_code target)
  list(TRANSFORM FFN_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE flags)
  list(APPEND flags -std=c++17 -O3 -ffp-contract=off -fPIC -fvisibility=hidden -fno-exceptions -Wall
       -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
       -D__HIP_PLATFORM_AMD__= -DHAS_GPU=1)
  if(FFN_WERROR)
    list(APPEND flags -Werror)
  endif()
  separate_arguments(own_flags UNIX_COMMAND "$ENV{HIPFLAGS}")
  list(APPEND flags ${own_flags})
  set(objects "")
  foreach(source ${ARGN})
    cmake_path(GET source STEM name)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/hip_${name}.o)
    add_custom_command(
      OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d COMMENT "Building HIP object ${name}" VERBATIM
      COMMAND ${CMAKE_COMMAND} -E env HIP_PLATFORM=amd ${FFN_HIPCC} ${flags} -MD -MF ${object}.d
              -x hip -c ${CMAKE_CURRENT_SOURCE_DIR}/${source} -o ${object})
    list(APPEND objects ${object})
  endforeach()
  target_sources(${target} PRIVATE ${objects})
  set(ffn_hip_objects ${objects} PARENT_SCOPE)
endfunction()
