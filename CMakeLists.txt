cmake_minimum_required(VERSION 3.26)
project(jax_rocm_ar LANGUAGES CXX)

set(JRA_HIP AUTO CACHE STRING "Build the HIP backend: AUTO (if there is a compiler), ON or OFF")
set(JRA_CUDA AUTO CACHE STRING "Build the CUDA backend: AUTO (if there is a compiler), ON or OFF")
option(JRA_PYTHON "Build the Python extensions" ON)
option(JRA_NATIVE_TESTS "Build the tests that run the kernels without JAX" OFF)
set(JRA_FLASHINFER "" CACHE PATH "Build benchmarks/kernels with the headers in this folder")
option(JRA_WERROR "Make warnings errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
foreach(language CXX HIP CUDA)
  set(CMAKE_${language}_STANDARD 20)
  # The extensions define the same symbols and share a process.
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()

find_package(Threads REQUIRED)
include(cmake/toolchains.cmake)
include(cmake/backend.cmake)

if(JRA_PYTHON)
  jra_find_python()
endif()

jra_add_backend(host CXX)
jra_find_hip()
if(JRA_hip_FOUND)
  jra_add_backend(hip HIP)
endif()
jra_find_cuda()
if(JRA_cuda_FOUND)
  jra_add_backend(cuda CUDA)
  if(JRA_FLASHINFER)
    add_subdirectory(benchmarks)
  endif()
endif()

message(STATUS "jax_rocm_ar backends: CPU: built; HIP: ${JRA_hip_STATUS}; CUDA: ${JRA_cuda_STATUS}")
if(JRA_PYTHON)
  # `doctor`, and the warning on a GPU without its backend, read this.
  file(WRITE ${CMAKE_BINARY_DIR}/build_report.txt
       "host: built\nhip: ${JRA_hip_STATUS}\ncuda: ${JRA_cuda_STATUS}\n")
  install(FILES ${CMAKE_BINARY_DIR}/build_report.txt DESTINATION jax_rocm_ar/_src/lib)
  # Python reads this copy, so that it can plan, and fall back, where no extension loads.
  add_custom_command(
    TARGET _host POST_BUILD VERBATIM WORKING_DIRECTORY $<TARGET_FILE_DIR:_host>
    COMMAND ${CMAKE_COMMAND} -E env PYTHONPATH=. ${Python_EXECUTABLE} -c
            "print(__import__('_host').CATALOGUE, file=open('catalogue.json', 'w'), flush=True)")
  install(FILES $<TARGET_FILE_DIR:_host>/catalogue.json DESTINATION jax_rocm_ar/_src/lib)
  # For users' own kernels: the public header, and those that it includes.
  install(DIRECTORY xla_ffi/ DESTINATION jax_rocm_ar/_src/lib/include FILES_MATCHING
          REGEX "/(jax_rocm_ar|limits|([a-z]+_)?device|arena|directory|fault|named|signals|sizes|table|waiting)\\.h$"
          REGEX "/(ffi|kernels|runtime)$" EXCLUDE)
endif()
