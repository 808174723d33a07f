// What the host passes to the kernel that makes one pass over a bucket of an optimizer's leaves.
//
// Each leaf is cut into a slice for every rank. A rank's shard is its slices of all leaves, one
// after the other. jax_rocm_ar/_src/optim/layout.py does the cutting.
#pragma once

#include "kernels/common/arguments.h"

namespace jra {

inline constexpr uint32_t kMaxLeaves = 128;
inline constexpr uint32_t kSliceUnit = 8;  // A slice has a multiple of that many elements.

// A tile is the part of a slice that one wave works on at a time.
inline constexpr uint32_t kThreadElements = platform::kIsGpu ? 16 : 128;
inline constexpr uint32_t kTileElements = kThreadElements * platform::kWaveSize;

// `before` multiplies a rank's gradient before it is sent, and `after` the sum. `adds` is not 0 if
// the sum is added to `kept`. `skips` is not 0, on all ranks, if the pass is to change nothing.
JRA_NAMED_FIELDS(FlowFactors, float, before, after, adds, skips);
JRA_NAMED_FIELDS(MomentFactors, float, b1, one_minus_b1, b2, one_minus_b2);
JRA_NAMED_FIELDS(DirectionFactors, float, mu_correction, nu_correction, eps, eps_root);
// `penalty` is weight decay that joins the gradient, and `decay` that which joins the update.
// `dependency` is never read: it makes XLA hold the pass back until that number is ready.
JRA_NAMED_FIELDS(RateFactors, float, penalty, decay, learning, dependency);

// The numbers that change from step to step. They lie in device memory, because a graph replays
// frozen arguments.
struct Factors {
  FlowFactors flow;
  MomentFactors moments;
  DirectionFactors direction;
  RateFactors rates;
};

// Buffers that a pass does not have are null.
struct BucketArguments {
  Group group;
  uint32_t leaves;
  uint32_t tiles;
  uint32_t block_tiles;  // Block b owns that many tiles, from b * block_tiles.
  uint32_t scatters;     // whether the gradient comes from the ranks' leaves, or from `reduced`
  uint32_t gathers;      // whether new weights go to every rank's leaves
  Element gradient;
  Element gradient_wire;
  Element parameter;
  Element parameter_wire;
  Element moment;
  std::byte* factors;
  std::byte* ratios;  // float32 for each leaf
  std::byte* sums;    // two float32 for each block and leaf
  // Shards. Without a master, the weights are this rank's slices of the parameters.
  std::byte* reduced;
  std::byte* kept;
  std::byte* mu;
  std::byte* nu;
  std::byte* master;

  uint32_t decayed[kMaxLeaves / 32];  // a bit for each leaf
  uint32_t sizes[kMaxLeaves];
  // Where each leaf begins, and the last one ends.
  uint32_t first_tiles[kMaxLeaves + 1];
  uint32_t offsets[kMaxLeaves + 1];  // in a shard
  std::byte* gradients[kMaxLeaves];
  std::byte* parameters[kMaxLeaves];
};
static_assert(sizeof(BucketArguments) <= 4096, "A kernel takes no more.");

}  // namespace jra
