// How many devices work together.
#pragma once

#include <cstdint>

#include "platform/limits.h"

namespace jra {

inline constexpr uint32_t kMaxRanks = 8;   // in one group
inline constexpr uint32_t kMaxSlots = 64;  // devices on one host; a slot is a device's index there
inline constexpr uint32_t kMaxPeers = kMaxRanks - 1;
inline constexpr uint32_t kNoPeer = kMaxPeers;

}  // namespace jra
