// How a kernel finds a symmetric buffer.
//
// A program holds no address, or a replayed graph would outlive it. It passes an id, which names
// an entry of the device's directory and fits only as long as that buffer lives.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/named.h"
#include "protocol/sizes.h"

namespace jra {

inline constexpr uint32_t kMaxBuffers = 1024;

struct BufferId {
  uint32_t index;
  uint32_t serial;
};

struct DirectoryEntry {
  uint64_t key;       // the id's serial << 32 | a hash of the buffer's name and type; 0 if free
  uint64_t offset;    // of the data in its pool
  uint64_t position;  // of this device in its group of the pool
  std::byte* addresses[kMaxSlots];  // of the data, on each device of that group
};

// A buffer's signals lie just before its data, the first one last. Only low halves count.
struct alignas(128) SignalWords {
  uint64_t added[kMaxRanks];  // by each position of the group
  uint64_t difference;
  uint64_t awaited;  // by the owner's last wait
};

// kNext is for at least that many more than the last wait was for.
JRA_NAMED_ENUM(Until, kNext, kAtLeast, kEqual);

// A pool begins with two halves for each block, where it leaves its part of a two-shot sum.
inline constexpr uint32_t kScratchHalfBytes = 64 << 10;
inline constexpr uint32_t kScratchBytes = platform::kMaxBlocks * 2 * kScratchHalfBytes;

}  // namespace jra
