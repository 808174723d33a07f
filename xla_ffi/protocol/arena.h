// The layout of an arena: one Control, then a Channel for each (sending device, block).
// Nothing in it depends on a call's grid or group, so any devices of a host form a group for free.
#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/directory.h"
#include "protocol/sizes.h"

namespace jra {

inline constexpr uint32_t kPacketPairs = 1536;  // in a bank; each is 16 bytes, half of them data
inline constexpr uint32_t kPullRoundBytes = 32 << 10;  // of a bulk region

// The top bit keeps an epoch apart from zeroed memory.
inline constexpr uint32_t kFirstEpoch = 0x80000000;
inline constexpr uint32_t kLastEpoch = 0xffffffff;

// Raw data never lies where a flag is polled, or it could pass for one.
struct Bank {
  alignas(256) uint64_t header;
  alignas(256) std::byte packets[kPacketPairs * 16];
  alignas(256) std::byte bulk[platform::kBulkRegionBytes];
};

struct Channel {
  Bank banks[2];
};

// Graphs replay frozen arguments, so what changes from call to call lives here.
struct alignas(128) BlockState {
  uint32_t running;
  uint32_t epochs[kMaxSlots];  // of the next round with each peer
};

// A block's channels to the other blocks of its team, on the same device. See protocol/team.h.
inline constexpr uint32_t kMaxTeam = platform::kIsGpu ? 16 : 1;
struct alignas(128) TeamState {
  uint32_t rounds[kMaxTeam];  // so far, with each member
  alignas(128) uint64_t packets[2][kMaxTeam][2];
};

// How many collectives a block and the same one on a peer have ended early. See protocol/readers.h.
struct Reads {
  uint64_t here;
  uint64_t there;
};

struct alignas(256) Control {
  alignas(128) uint64_t abort;  // a Fault, written by this device or a peer; stays until init
  uint64_t slots_to_settle;     // 0 if all `reads` are known to be level
  alignas(128) uint64_t greetings[kMaxSlots];
  BlockState blocks[platform::kMaxBlocks];
  TeamState teams[platform::kMaxBlocks];
  Reads reads[kMaxSlots * platform::kMaxBlocks];
  DirectoryEntry directory[kMaxBuffers];
};

// In `timeout`, the lowest bits of the ticks. The watchdog keeps changing them; 0 if there is
// none.
inline constexpr uint32_t kBeatMask = 0xff00;

// Host memory, so that the host reads and writes it while kernels run. Only slow paths touch it.
struct HostPage {
  uint64_t fault;     // the first Fault that this device met
  uint64_t timeout;   // ticks << 8 | the FaultKind to report when they have passed
  uint64_t departed;  // a bit for each slot that will send no more
  uint64_t dead;      // those of them that may not have finished their part
  uint32_t peer_signatures[kMaxSlots];  // of the other call, after a mismatch
};

constexpr size_t ArenaBytes(uint32_t slots) {
  return sizeof(Control) + size_t{slots - 1} * platform::kMaxBlocks * sizeof(Channel);
}
static_assert(ArenaBytes(8) <= 64 << 20);

// Where the channels, one per block, through which `sender` writes begin in the arena of `owner`.
JRA_ANYWHERE uint32_t ChannelsOffset(uint32_t owner, uint32_t sender) {
  return sizeof(Control) + (sender - (sender > owner)) * platform::kMaxBlocks * sizeof(Channel);
}

// One rank's view of a call's group; a kernel argument. Its peers are the other ranks, in order.
struct Group {
  Control* control;
  uint32_t size;
  uint32_t rank;
  uint32_t slot;
  uint32_t signature;
  uint32_t slots[kMaxPeers];
  uint32_t inboxes[kMaxPeers];  // offsets in this rank's arena
  std::byte* outboxes[kMaxPeers];
  Control* controls[kMaxPeers];
  HostPage* host;
};

}  // namespace jra
