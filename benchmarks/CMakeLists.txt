# Included when JRA_FLASHINFER names the folder flashinfer/data of the flashinfer-python package.
add_executable(kernels kernels.cc peers.cu)
target_include_directories(kernels PRIVATE ${PROJECT_SOURCE_DIR}/tests/native)
target_include_directories(kernels SYSTEM PRIVATE ${JRA_FLASHINFER}/include
                           ${JRA_FLASHINFER}/spdlog/include ${JRA_FLASHINFER}/cutlass/include)
target_compile_options(kernels PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -w>)
target_link_libraries(kernels PRIVATE jra_cuda)
set_target_properties(kernels PROPERTIES CUDA_ARCHITECTURES 90-real)
