// The signals of a symmetric buffer: 32-bit counters that any rank sets or adds to.
//
// Links need not offer read-modify-write, so a signal is a sum. Each sender keeps what it has added
// in a word of its own, and a set stores the difference that brings the sum to its value.
#pragma once

#include "protocol/waiting.h"

namespace jra {

// Signal `index` of the buffer whose data begins at `data`.
JRA_DEVICE SignalWords* SignalOf(std::byte* data, uint32_t index) {
  return reinterpret_cast<SignalWords*>(data) - 1 - index;
}

JRA_DEVICE uint32_t ReadSignal(const SignalWords* signal, bool with_difference) {
  uint64_t words[kMaxRanks + 1];
  JRA_UNROLL
  for (uint32_t sender = 0; sender < kMaxRanks; ++sender) {
    words[sender] = platform::LoadFlag(&signal->added[sender]);
  }
  words[kMaxRanks] = with_difference ? platform::LoadFlag(&signal->difference) : 0;
  uint32_t sum = 0;
  JRA_UNROLL
  for (const uint64_t word : words) sum += static_cast<uint32_t>(word);
  return sum;
}

// A store that is worked out first, so that its loads overlap with the data that it vouches for.
class SignalStore {
 public:
  SignalStore() = default;

  JRA_DEVICE SignalStore(SignalWords* signal, uint32_t sender, bool sets, uint32_t value)
      : word_(sets ? &signal->difference : &signal->added[sender]),
        value_(sets ? value - ReadSignal(signal, /*with_difference=*/false)
                    : value + static_cast<uint32_t>(platform::LoadFlag(word_))) {}

  // For one thread, after every writer has called ReleaseWrites and passed a barrier.
  JRA_DEVICE void Publish() const { platform::StorePublishingFlag(word_, value_); }

 private:
  uint64_t* word_ = nullptr;
  uint32_t value_ = 0;
};

// For a wait that does not know its peer, but only that it is `anyone`. Then a dead member of the
// group ends the wait. One that has only left may have finished its part, so all of those must.
JRA_DEVICE bool GivesUpOn(uint32_t anyone, const Group& group, Wait& wait) {
  if (platform::LoadFlag(&group.control->abort)) return true;
  if (!wait.IsTimeToLook()) return false;
  const uint64_t timeout = platform::LoadFlag(&group.host->timeout);
  const uint64_t dead = platform::LoadFlag(&group.host->dead);
  const uint64_t departed = platform::LoadFlag(&group.host->departed);
  uint32_t slot = group.slot, rank = anyone, left = 0;
  JRA_NO_UNROLL
  for (uint32_t peer = 0; peer + 1 < group.size; ++peer) {
    left += departed >> group.slots[peer] & 1;
    if (dead >> group.slots[peer] & 1 || (left + 1 == group.size && rank == anyone)) {
      slot = group.slots[peer], rank = RankOf(group, peer);
    }
  }
  const uint32_t kind = wait.Look(timeout, rank != anyone, rank);
  if (kind) AbortFor(group, kind, slot, rank);
  return kind != 0;
}

// For one thread; readers pass a barrier after it. False means a fault.
JRA_DEVICE bool AwaitSignal(const Group& group, SignalWords* signal, Until until, uint32_t value) {
  if (until == Until::kNext) value += platform::LoadFlag(&signal->awaited);
  const uint32_t slack = until == Until::kEqual ? 0 : 0x7fffffff;
  // The words are not read at one instant. Only a second reading, after an acquire, cannot mix
  // those from before a set with those from after it.
  bool held = false, failed = false;
  Wait wait;
  JRA_NO_UNROLL
  while (!failed) {
    const bool holds = ReadSignal(signal, /*with_difference=*/true) - value <= slack;
    if (holds && held) break;
    held = holds;
    if (holds) {
      platform::AcquireFlags();
    } else if (JRA_RARELY(platform::Backoff(++wait.polls))) {
      failed = GivesUpOn(kAnySender, group, wait);
    }
  }
  platform::AcquireFlags();  // On every way out, which lets a rule on the machine code prove it.
  if (!failed) platform::StoreFlag(&signal->awaited, uint64_t{value});
  return !failed;
}

}  // namespace jra
