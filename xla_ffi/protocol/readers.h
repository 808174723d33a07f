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
  // Only starts a load, so that it overlaps with the reading.
  JRA_DEVICE explicit ReadReceipts(const Group& group) {
    if (platform::kIsGpu && TendedPeer() + 1 < group.size) count_ = CountWith(group, TendedPeer());
  }

  // For all threads, after they have used what they read. The host has `slots` devices.
  JRA_DEVICE void Send(const Group& group, uint32_t slots) const {
    platform::BlockBarrier();
    JRA_NO_UNROLL
    for (uint32_t peer = TendedPeer(); peer + 1 < group.size; peer += platform::ThreadCount()) {
      const uint64_t count = (platform::kIsGpu ? count_ : CountWith(group, peer)) + 1;
      platform::StoreFlag(&ReadsWith(*group.controls[peer], group.slot).there, count);
      platform::StoreFlag(&ReadsWith(*group.control, group.slots[peer]).here, count);
      platform::StoreFlag(&group.control->slots_to_settle, uint64_t{slots});
    }
  }

 private:
  static JRA_DEVICE Reads& ReadsWith(Control& control, uint32_t slot) {
    return control.reads[slot * platform::kMaxBlocks + platform::BlockIndex()];
  }

  static JRA_DEVICE uint64_t CountWith(const Group& group, uint32_t peer) {
    return platform::LoadFlag(&ReadsWith(*group.control, group.slots[peer]).here);
  }

  uint64_t count_ = 0;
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
        failed = JRA_RARELY(platform::Backoff(++wait.polls)) && GivesUpOnSignal(group, wait);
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
