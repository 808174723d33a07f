// Lets a collective that reads its peers' symmetric buffers end before they have read its own.
//
// Each block only tells its peers that it has finished. This rank's next write to a symmetric
// buffer waits for their word, which by then has nearly always come. That is safe if all ranks that
// can write the buffer took part, and so only for the pool's whole group.
#pragma once

#include "protocol/signals.h"

namespace jra {

class ReadReceipts {
 public:
  // A GPU works them out first, so that the loads overlap with the reading. The host has `slots`
  // devices.
  JRA_DEVICE ReadReceipts(const Group& group, uint32_t slots) : slots_(slots) {
    if (platform::kIsGpu && TendedPeer() + 1 < group.size) tended_ = For(group, TendedPeer());
  }

  // For all threads, after they have used what they read.
  JRA_DEVICE void Send(const Group& group) const {
    platform::BlockBarrier();
    if constexpr (platform::kIsGpu) {
      if (tended_.here) Send(group, tended_);
    } else {
      for (uint32_t peer = 0; peer + 1 < group.size; ++peer) Send(group, For(group, peer));
    }
  }

 private:
  struct Receipt {
    uint64_t* there;
    uint64_t* here;
    uint64_t count;
  };

  static JRA_DEVICE Receipt For(const Group& group, uint32_t peer) {
    const auto index = [](uint32_t slot) JRA_LAMBDA {
      return slot * platform::kMaxBlocks + platform::BlockIndex();
    };
    uint64_t* here = &group.control->reads[index(group.slots[peer])].here;
    return {&group.controls[peer]->reads[index(group.slot)].there, here, platform::LoadFlag(here)};
  }

  JRA_DEVICE void Send(const Group& group, const Receipt& receipt) const {
    platform::StoreFlag(receipt.there, receipt.count + 1);
    platform::StoreFlag(receipt.here, receipt.count + 1);
    platform::StoreFlag(&group.control->slots_to_settle, uint64_t{slots_});
  }

  uint32_t slots_;
  Receipt tended_ = {};
};

class Readers {
 public:
  // Only starts a load.
  JRA_DEVICE explicit Readers(const Group& group)
      : slots_(platform::LoadFlag(&group.control->slots_to_settle)) {}

  // For all threads, each with whether it has failed. Returns whether the block may write.
  JRA_DEVICE bool Await(const Group& group, bool failed) const {
    JRA_NO_UNROLL
    for (uint32_t index = platform::ThreadIndex(); index < slots_ * platform::kMaxBlocks && !failed;
         index += platform::ThreadCount()) {
      const Reads& reads = group.control->reads[index];
      Wait wait;
      while (platform::LoadFlag(&reads.there) != platform::LoadFlag(&reads.here) && !failed) {
        failed = JRA_RARELY(platform::Backoff(++wait.polls)) && GivesUpOn(kAnyReader, group, wait);
      }
    }
    if (platform::BlockAny(failed)) return false;
    // Another block that sees this may skip its own wait.
    if (slots_ && TendedPeer() == 0)
      platform::StoreFlag(&group.control->slots_to_settle, uint64_t{0});
    return true;
  }

 private:
  uint32_t slots_;
};

}  // namespace jra
