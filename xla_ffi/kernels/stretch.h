// The host's reduction of whole words that lie one after the other in every rank's input.
#pragma once

#include "kernels/arguments.h"

namespace jra {

struct Stretch {
  const std::byte* inputs[kMaxRanks];  // by rank
  uint32_t ranks;
  std::byte* output;  // may be one of the inputs
  uint32_t bytes;
  Reduction reduction;
};

void ReduceStretch(const Stretch& stretch);

}  // namespace jra
