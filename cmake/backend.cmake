# Builds the one kernel source for a platform: the library jra_<platform>, and on top of it the
# extension _<platform> and the native test.
include(CheckCXXCompilerFlag)

set(JRA_SOURCE ${PROJECT_SOURCE_DIR}/xla_ffi)
file(GLOB JRA_KERNELS CONFIGURE_DEPENDS ${JRA_SOURCE}/kernels/*/*.cc)
file(GLOB JRA_RUNTIME CONFIGURE_DEPENDS ${JRA_SOURCE}/runtime/*.cc ${JRA_SOURCE}/kernels/*.cc)
file(GLOB JRA_FFI CONFIGURE_DEPENDS ${JRA_SOURCE}/ffi/*.cc)

function(jra_add_backend platform language)
  set(library jra_${platform})
  string(TOUPPER ${platform} upper)
  add_library(${library} STATIC ${JRA_RUNTIME})
  target_include_directories(${library} PUBLIC ${JRA_SOURCE})
  target_compile_definitions(${library} PUBLIC JRA_PLATFORM_${upper})
  target_link_libraries(${library} PUBLIC Threads::Threads)
  target_compile_options(${library} PUBLIC $<$<COMPILE_LANGUAGE:CXX,HIP>:-Wall>)
  set_target_properties(${library} PROPERTIES COMPILE_WARNING_AS_ERROR ${JRA_WERROR})

  if(platform STREQUAL host)
    target_sources(${library} PRIVATE ${JRA_KERNELS} ${JRA_SOURCE}/platform/host_driver.cc)
    # GCC cannot see that the ranks whose words are read are those whose words were written.
    target_compile_options(${library} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
    # A square root that may set errno is not vectorised, nor a choice between results that may trap.
    target_compile_options(${library} PRIVATE -fno-math-errno -fno-trapping-math)
    # Otherwise GCC copies words by 16 bytes, and the 32-byte loads that follow stall on them.
    check_cxx_compiler_flag("-mmove-max=256 -mstore-max=256" JRA_HAS_WIDE_MOVES)
    if(JRA_HAS_WIDE_MOVES)
      target_compile_options(${library} PRIVATE -mmove-max=256 -mstore-max=256)
    endif()
  else()
    # A file has one language in CMake, so each GPU compiles the kernels through files of its own.
    foreach(kernel ${JRA_KERNELS})
      cmake_path(RELATIVE_PATH kernel BASE_DIRECTORY ${JRA_SOURCE} OUTPUT_VARIABLE name)
      if(name MATCHES "^kernels/host/")
        continue()
      endif()
      set(wrapper ${CMAKE_BINARY_DIR}/${platform}/${name})
      file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include <${name}>\n")
      set_source_files_properties(${wrapper} PROPERTIES LANGUAGE ${language})
      target_sources(${library} PRIVATE ${wrapper})
    endforeach()
    target_sources(${library} PRIVATE ${JRA_SOURCE}/platform/gpu_driver.cc)
    target_link_libraries(${library} PUBLIC jra_${platform}_vendor)
  endif()

  if(JRA_PYTHON)
    set(module _${platform})
    nanobind_add_module(${module} NOMINSIZE NB_DOMAIN jax_rocm_ar ${JRA_FFI})
    target_link_libraries(${module} PRIVATE ${library})
    target_include_directories(${module} SYSTEM PRIVATE ${JRA_XLA_INCLUDE})
    target_compile_definitions(${module} PRIVATE JRA_MODULE_NAME=${module}
                                                 JRA_JAXLIB_VERSION="${JRA_JAXLIB_VERSION}")
    # The GPU's compiler would link its own C++ library, which may be newer than the process's.
    set_target_properties(${module} PROPERTIES LINKER_LANGUAGE CXX)
    set_target_properties(${module} PROPERTIES INSTALL_RPATH "${JRA_${platform}_RPATH}")
    install(TARGETS ${module} LIBRARY DESTINATION jax_rocm_ar/_src/lib)
  endif()

  if(JRA_NATIVE_TESTS)
    add_executable(ranks_test_${platform} ${PROJECT_SOURCE_DIR}/tests/native/ranks_test.cc)
    target_link_libraries(ranks_test_${platform} PRIVATE ${library})
    set_target_properties(ranks_test_${platform} PROPERTIES LINKER_LANGUAGE CXX)
  endif()
endfunction()
