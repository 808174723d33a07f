// What the host passes to the kernels of symmetric buffers, and how it finds them.
#pragma once

#include <vector>

#include "kernels/registry.h"
#include "protocol/table.h"

namespace jra {

struct Registered {
  const std::byte* ticket;
  uint32_t fingerprint;  // the lower half of the entry's key
  uint64_t slots;        // of the call's ranks, a byte each
};

enum class Signalling : uint32_t { kNone, kAdd, kSet, kAwait };

// Between an array and one rank's buffer. The four operands are int32.
struct TransferArguments {
  Group group;
  Registered buffer;
  const std::byte* peer;  // null for this rank itself
  const std::byte* row;
  const std::byte* signal;
  const std::byte* value;
  std::byte* array;
  uint32_t bytes;
  uint32_t block_bytes;
  uint32_t row_bytes;
  uint32_t last_row;  // the highest at which the array fits
  uint32_t signals;
  Signalling signalling;
  Until until;
  uint64_t poison;
};

// A collective that reads the same part of every rank's buffer.
struct PullArguments {
  Group group;
  Registered buffer;
  uint32_t offset;
  uint32_t host_slots;
  uint32_t is_whole_group;  // of the pool
  Shards input;             // with no base
  Shards output;
  uint32_t shard_words;
  uint32_t block_words;
  uint64_t poison;
  Reduction reduction;
};

struct TableArguments {
  Group group;
  Registered buffer;
  uint32_t bytes;
  uint32_t signals;
  Table* table;
};

struct PullKernel {
  std::string_view name;
  Split input;
  Split output;
  Variants variants;
};

PullKernel PullOneShotKernel();
PullKernel PullTwoShotBulkKernel();
PullKernel PullTwoShotPacketsKernel();
PullKernel PullAllGatherKernel();

inline std::span<const PullKernel> PullKernels() {
  static const PullKernel kernels[] = {PullOneShotKernel(), PullTwoShotBulkKernel(),
                                       PullTwoShotPacketsKernel(), PullAllGatherKernel()};
  return kernels;
}

const void* PutEntry();
const void* GetEntry();
const void* BarrierEntry();  // takes TableArguments, and writes no table
const void* FillTableEntry();

inline std::vector<const void*> SymmetricEntries() {
  std::vector entries = {PutEntry(), GetEntry(), BarrierEntry(), FillTableEntry()};
  for (const PullKernel& kernel : PullKernels()) {
    const Variants& variants = kernel.variants;
    entries.insert(entries.end(),
                   {variants.for_2, variants.for_4, variants.for_8, variants.for_any});
  }
  return entries;
}

}  // namespace jra
