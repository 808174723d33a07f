// What `Buffer.call` hands to a user's kernel. docs/symmetric-memory.md promises the first four
// fields.
#pragma once

#include "protocol/arena.h"

namespace jra {

// Changes with the layout of anything that jax_rocm_ar.h reads.
inline constexpr uint32_t kTableFormat = 1;

struct Table {
  std::byte* data[kMaxRanks];  // by rank; all null after a fault
  uint32_t rank;
  uint32_t size;
  uint32_t bytes;
  uint32_t format;
  uint32_t signals;
  uint32_t position;
  Group group;
};

}  // namespace jra
