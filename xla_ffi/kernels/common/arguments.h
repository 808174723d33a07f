// What the host passes to a collective's kernel.
#pragma once

#include <bit>

#include "protocol/arena.h"

namespace jra {

// How a kernel sees one of its buffers.
enum class Split {
  kWhole,   // one shard, the same for all ranks
  kRuns,    // a shard for each rank, along a dimension that the call names
  kSlices,  // a shard for each rank, cut at whole words
};

// GPUs have no instruction to divide.
struct Divisor {
  uint32_t value;
  uint32_t reciprocal;
  uint32_t shift;

  // Exact for dividends below 2^31 (Granlund and Montgomery, 1994).
  static Divisor Of(uint32_t value) {
    const uint32_t shift = 31 + std::bit_width(value - 1);
    return {value, static_cast<uint32_t>((uint64_t{1} << shift) / value + 1), shift};
  }

  JRA_ANYWHERE uint32_t Into(uint32_t dividend) const {
    return uint64_t{dividend} * reciprocal >> shift;
  }
};

// A buffer seen as one shard per rank. A shard is a series of equal runs of bytes, which covers a
// split along any dimension. With no shard_stride, every rank's shard is the whole buffer.
struct Shards {
  std::byte* base;
  uint32_t buffer_bytes;  // Slices of an all-reduce can reach past it; that part does not exist.
  uint32_t shard_bytes;
  uint32_t shard_stride;
  uint32_t run_bytes;
  uint32_t run_gap;         // between the end of a run and the start of the shard's next
  uint32_t run_reciprocal;  // with the shift, of the Divisor for run_bytes
  uint32_t run_shift;
};

JRA_NAMED_ENUM(Combiner, kSumBfloat16, kSumFloat16, kSumFloat32, kSumFloat64, kSum32, kSum64,
               kExtreme16, kExtreme32, kExtreme64);

// Maps a value's bits to an unsigned key, so that one comparison serves the maximum and the
// minimum of floats, signed and unsigned integers.
struct Ordering {
  uint64_t flip;              // in every value
  uint64_t flip_if_negative;  // in values whose top bit is set
  uint64_t infinity;          // A larger magnitude is a NaN, which wins.

  bool operator==(const Ordering&) const = default;
};

struct Reduction {
  Combiner combiner;
  Ordering ordering;

  bool operator==(const Reduction&) const = default;
};

// Of the part of a reduction that a rank has worked out.
enum class Receivers { kSelf, kAll };

// One rank's part in a permute.
struct Route {
  uint32_t source = kNoPeer;
  uint32_t target = kNoPeer;
  uint32_t keeps_own = false;
};

struct CollectiveArguments {
  Group group;
  Shards input;
  Shards output;
  uint32_t shard_words;
  uint32_t block_words;  // Block b owns that many words of every shard, from b * block_words.
  Route route;
  uint64_t poison;  // what fills the result after a fault
  Reduction reduction;
};

inline constexpr uint32_t kMaxOperands = 64;  // in one launch
inline constexpr uint32_t kMaxOperandTypes = 8;

struct Operand {
  std::byte* input;
  std::byte* output;
  uint32_t bytes;  // of a shard; of the whole buffer if that is cut into slices
  uint32_t type;
  Divisor input_runs;  // the bytes of a run, from which the rest of a Shards follows
  Divisor output_runs;
};

struct OperandType {
  uint64_t poison;
  Reduction reduction;

  bool operator==(const OperandType&) const = default;
};

// A collective of several operands, whose shards count as one after the other. Each begins at a
// multiple of the wave's size, so a wave works on one operand at a time.
struct CombinedArguments {
  Group group;
  uint32_t shard_words;
  uint32_t block_words;
  Route route;
  uint32_t first_words[kMaxOperands];  // `shard_words` for those that the call lacks
  Operand operands[kMaxOperands];
  OperandType types[kMaxOperandTypes];
};
static_assert(sizeof(CombinedArguments) <= 4096, "A kernel takes no more.");

// The upper digit is the size in bytes.
JRA_NAMED_ENUM(Element, kFloat8E4m3fn = 0x10, kFloat8E4m3fnuz = 0x11, kBfloat16 = 0x20,
               kFloat16 = 0x21, kFloat32 = 0x40);

JRA_ANYWHERE constexpr uint32_t ElementBytes(Element element) {
  return static_cast<uint32_t>(element) >> 4;
}

// How many columns of a row a thread works on at a time, as float32.
inline constexpr uint32_t kThreadColumns = platform::kBulkWordBytes / sizeof(float);

// Where a model's own norm departs from that of psum_rms_norm.
struct NormForm {
  Element statistics = Element::kFloat32;  // holds the squares, their mean and its root
  Element scale = Element::kFloat32;       // holds the weight, before and after the offset
  float weight_offset = -0.0f;             // Adding that changes no number, not even -0.
};

// A block owns a segment of the rows: `block_rows` whole ones, or a part of one that a team shares.
struct NormArguments {
  Group group;
  Shards segment;  // the first block's, in the operand
  uint32_t shard_words;
  uint32_t rows;
  uint32_t block_rows;
  uint32_t team_shift;  // A team has 1 << team_shift blocks.
  uint32_t columns;     // of a row, or of a block's part
  Element element;      // of the operand and both residuals
  Element weight_element;
  Element normed_element;
  float epsilon;
  NormForm form;
  uint32_t is_plain_bfloat16;  // whether all types are that, and `form` changes nothing
  std::byte* residual;
  std::byte* weight;
  std::byte* normed;
  std::byte* new_residual;
  std::byte* scales;  // only with an FP8 result
  Reduction reduction;
};

}  // namespace jra
