// Checks the buffers of one pass over an optimizer's bucket, and launches it. Allocates nothing.
#pragma once

#include <span>

#include "kernels/catalogue.h"
#include "kernels/optimizer/arguments.h"
#include "runtime/device.h"

namespace jra {

struct BucketTypes {
  Element gradient, gradient_wire, parameter, parameter_wire, moment;
};

// What a pass does not have is empty.
struct BucketBuffers {
  std::span<std::byte> factors, ratios, sums, reduced, kept, mu, nu, master;
};

// Its methods throw std::runtime_error.
class BucketLaunch {
 public:
  BucketLaunch(const Group& group, BucketTypes types, bool scatters, bool gathers);

  void AddLeaf(size_t size, bool decayed, std::span<std::byte> gradient,
               std::span<std::byte> parameter);
  void Launch(const Device& device, platform::Stream stream, const Code& code, uint32_t blocks,
              const BucketBuffers& buffers);

 private:
  BucketArguments arguments_;
};

}  // namespace jra
