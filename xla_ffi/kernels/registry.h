// The kernels as the host sees them.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "kernels/arguments.h"

namespace jra {

// The first three need whole, aligned words and a group of just that size.
struct Variants {
  uint32_t word_bytes;
  const void* for_2;
  const void* for_4;
  const void* for_8;
  const void* for_any;
};

struct Kernel {
  std::string_view name;
  Split input;
  Split output;
  Variants packets;
  Variants bulk;
};

Kernel OneShotAllReduceKernel();
Kernel TwoShotAllReduceKernel();
Kernel PulledAllReduceKernel();
Kernel OneShotRmsNormKernel();
Kernel TwoShotRmsNormKernel();
Kernel ReduceScatterKernel();
Kernel AllGatherKernel();
Kernel AllToAllKernel();
Kernel PermuteKernel();

inline std::span<const Kernel> Kernels() {
  static const Kernel kernels[] = {
      OneShotAllReduceKernel(), TwoShotAllReduceKernel(), PulledAllReduceKernel(),
      ReduceScatterKernel(),    AllGatherKernel(),        AllToAllKernel(),
      PermuteKernel(),          OneShotRmsNormKernel(),   TwoShotRmsNormKernel()};
  return kernels;
}

// One pass over a bucket of an optimizer's leaves, for any group.
struct BucketKernel {
  std::string_view name;
  const void* entry;
};
std::span<const BucketKernel> BucketKernels();

// Writes a word into a peer's arena the way that a collective would.
struct WriteArguments {
  uint64_t* address;
  uint64_t word;
};
const void* WriteWordEntry();

// Reports a fault unless the device runs the partition that the program was lowered for.
struct PlacementArguments {
  Group group;
  const uint32_t* partition;
  uint32_t expected;
};
const void* CheckPlacementEntry();

}  // namespace jra
