# Included when JRA_FLASHINFER names the folder flashinfer/data of the flashinfer-python package.
set(trtllm ${JRA_FLASHINFER}/csrc/nv_internal)
add_executable(kernels kernels.cc peers.cu)
add_executable(ragged ragged.cc)
add_executable(
  routing routing.cc routing_peer.cu
  ${trtllm}/tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.cu
  ${trtllm}/cpp/common/envUtils.cpp ${trtllm}/cpp/common/logger.cpp
  ${trtllm}/cpp/common/stringUtils.cpp ${trtllm}/cpp/common/tllmException.cpp)
target_compile_definitions(routing PRIVATE ENABLE_BF16)

foreach(program kernels ragged routing)
  target_include_directories(${program} PRIVATE ${PROJECT_SOURCE_DIR}/tests/native)
  target_include_directories(
    ${program} SYSTEM PRIVATE ${JRA_FLASHINFER}/include ${JRA_FLASHINFER}/spdlog/include
    ${JRA_FLASHINFER}/cutlass/include ${trtllm} ${trtllm}/include)
  target_compile_options(${program} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr -w>)
  target_link_libraries(${program} PRIVATE jra_cuda)
  set_target_properties(${program} PROPERTIES CUDA_ARCHITECTURES 90-real)
endforeach()
