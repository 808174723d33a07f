// Launches through CUDA's driver. Without graphs the host's launches set the pace, and those of the
// runtime library are slower, since it looks the context and the kernel up again each time.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <map>
#include <tuple>

#include "platform/vendor.h"

namespace jra::platform::vendor {

// The runtime has loaded the driver by now. Linking to it would keep us from loading without one.
template <typename Function>
Function* FromDriver(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  void* function = driver ? dlsym(driver, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("CUDA's driver has no ") + name);
  return reinterpret_cast<Function*>(function);
}

// Returns false, and launches nothing, unless `device` is current in this thread, as XLA's is.
inline bool LaunchOnCurrentDevice(int device, cudaStream_t stream, const void* entry,
                                  uint32_t blocks, uint32_t threads, void** parameters) {
  static auto* const current_context = FromDriver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  static auto* const launch = FromDriver<decltype(cuLaunchKernel)>("cuLaunchKernel");
  thread_local std::map<std::tuple<CUcontext, int, const void*>, CUfunction> functions;

  CUcontext context = nullptr;
  if (current_context(&context) != CUDA_SUCCESS || !context) return false;
  CUfunction& function = functions[{context, device, entry}];
  if (!function) {
    int current = 0;
    JRA_GPU_CALL(GetDevice, &current);
    if (current != device) return false;
    JRA_GPU_CALL(GetFuncBySymbol, &function, entry);
  }
  // The driver and the runtime number their errors alike.
  Check(static_cast<cudaError_t>(
            launch(function, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, nullptr)),
        "cuLaunchKernel");
  return true;
}

}  // namespace jra::platform::vendor
