// What XLA wants to know of a GPU before it compiles for it.
#pragma once

#include <hip/hip_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <map>

namespace stand_in {

inline constexpr size_t kMemoryBytes = size_t{1} << 30;

inline hipDeviceProp_t Mi300() {
  hipDeviceProp_t mi300 = {};
  std::strcpy(mi300.gcnArchName, "gfx942:sramecc+:xnack-");
  mi300.totalGlobalMem = kMemoryBytes;
  mi300.sharedMemPerBlock = mi300.regsPerBlock = 64 << 10;
  mi300.warpSize = 64;
  mi300.multiProcessorCount = 304;
  mi300.maxThreadsPerBlock = 1024;
  mi300.maxThreadsPerMultiProcessor = 2048;
  std::ranges::fill(mi300.maxThreadsDim, 1024);
  std::ranges::fill(mi300.maxGridSize, 1 << 16);
  mi300.clockRate = mi300.memoryClockRate = 2'000'000;
  mi300.memoryBusWidth = 8192;
  mi300.l2CacheSize = 4 << 20;
  return mi300;
}

inline int Mi300Attribute(hipDeviceAttribute_t attribute) {
  const hipDeviceProp_t mi300 = Mi300();
  const std::map<hipDeviceAttribute_t, int> known = {
      {hipDeviceAttributeWarpSize, mi300.warpSize},
      {hipDeviceAttributeMultiprocessorCount, mi300.multiProcessorCount},
      {hipDeviceAttributeMaxThreadsPerBlock, mi300.maxThreadsPerBlock},
      {hipDeviceAttributeMaxThreadsPerMultiProcessor, mi300.maxThreadsPerMultiProcessor}};
  return known.contains(attribute) ? known.at(attribute) : 64 << 10;
}

}  // namespace stand_in
