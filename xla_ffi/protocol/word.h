// The unit of data that a thread moves at a time.
#pragma once

#include "platform/device.h"

namespace jra {

template <uint32_t kSize>
struct Word {
  static constexpr uint32_t kBytes = kSize;
  static constexpr uint32_t kLanes = kSize / 4;

  uint32_t lanes[kLanes];
};

// The word at one position, from every rank of a group.
template <typename Word, uint32_t kPeers>
struct Row {
  Word own;
  Word peers[kPeers];
};

}  // namespace jra
