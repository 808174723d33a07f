// What the host passes to the kernels that route rows: ragged_all_to_all, dispatch and combine.
#pragma once

#include "kernels/common/arguments.h"

namespace jra {

// These kernels always have the largest block.
inline constexpr uint32_t kWaves = platform::kMaxThreads / platform::kWaveSize;

// What a wave of ragged_all_to_all copies at a time. Half that keeps too few loads in flight, and
// twice that spills registers.
inline constexpr uint32_t kTileBytes = 4096;
// Rows of a multiple of that, at such an address, are copied in words.
inline constexpr uint32_t kTileWordBytes = 16;

// With so many slices of so many bytes, their tiles can still be counted in 32 bits.
inline constexpr uint32_t kMaxSlices = 1024;
inline constexpr size_t kMaxRoutedBytes = size_t{1} << 33;

inline constexpr uint32_t kMaxExperts = 2048;
inline constexpr uint32_t kMaxChoices = 256;  // of experts, by the tokens of one round

// The rows of a combine have a multiple of that many columns, and so has what shares a scale.
inline constexpr uint32_t kCombinedColumns = 32;
// The columns that a thread loads at once. On a GPU, those of 16 bits then fill a word.
inline constexpr uint32_t kStripeColumns = (platform::kIsGpu ? 2 : 1) * kThreadColumns;
static_assert(kCombinedColumns % kStripeColumns == 0);

// How much of a token travels in one round. The host has one block, and so no use for small parts.
inline constexpr uint32_t kPartBytes = platform::kIsGpu ? 2 << 10 : 32 << 10;

// The most sums of one round for one rank. A block's own must fit in CUDA's shared memory.
inline constexpr uint32_t kSumsBytes = platform::kIsGpu ? 30 << 10 : platform::kBulkRegionBytes;
static_assert(kPartBytes <= kSumsBytes && kSumsBytes <= platform::kBulkRegionBytes);

struct Rows {
  std::byte* base;
  uint32_t count;
  uint32_t row_bytes;

  JRA_ANYWHERE std::byte* At(uint32_t row) const { return base + uint64_t{row} * row_bytes; }
};

struct RaggedArguments {
  Group group;
  Rows input;
  Rows output;
  const std::byte* input_offsets;
  const std::byte* send_sizes;
  const std::byte* output_offsets;
  const std::byte* recv_sizes;
  uint32_t index_bytes;
  uint32_t slices;  // for each rank
  uint32_t blocks;
  uint32_t is_aligned;
  uint64_t poison;
};

// A round moves one part of each token of a batch. Block b takes rounds b, b + blocks and so on, of
// which round r is part r % parts of batch r / parts.
struct Schedule {
  uint32_t blocks;
  uint32_t rounds;
  Divisor parts;
  uint32_t tokens;
  uint32_t batch_tokens;
  Divisor choices;  // by each token
  uint32_t stride;  // from one token to the next in a parcel
};

// The tokens, or their scales.
struct Cargo {
  Rows input;
  Rows output;
  uint32_t first_part;
  uint32_t is_aligned;
};

struct DispatchArguments {
  Group group;
  Schedule schedule;
  Cargo cargo[2];
  uint32_t experts;
  Divisor rank_experts;
  const std::byte* expert_ids;
  Rows places;  // for each rank and each of its choices: the row here, or -1
  std::byte* group_sizes;
  std::byte* dropped;
  uint64_t poison;
};

struct CombineArguments {
  Group group;
  Schedule schedule;
  Rows input;
  Rows scales;  // of an FP8 input
  Rows output;
  Rows places;
  const std::byte* weights;
  Element input_element;
  Element output_element;
  uint32_t stripes;       // in a row
  Divisor scale_stripes;  // that share a scale
  Divisor wave_tokens;    // of one rank, whose sums a wave makes in one go
  uint64_t poison;
};

}  // namespace jra
