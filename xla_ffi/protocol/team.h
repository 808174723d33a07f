// A few blocks of one launch that tell each other two numbers. It is a packet round in small: an
// epoch for each pair and two banks. Every packet is rewritten each time, so none ever grows old.
#pragma once

#include "protocol/channels.h"

namespace jra {

class Team {
 public:
  // The blocks whose indices differ only in their lowest `shift` bits.
  JRA_DEVICE Team(const Group& group, uint32_t shift) : size_(1 << shift) {
    if (size_ > 1 && platform::ThreadIndex() < size_) {
      rounds_ = platform::LoadFlag(&Own(group).rounds[platform::ThreadIndex()]);
    }
  }

  JRA_DEVICE uint32_t size() const { return size_; }

  // Thread d swaps `pair` for that of the block whose index is this one's XOR d. So a channel joins
  // the same two blocks in teams of every size. At most once in a kernel.
  template <typename Variant>
  JRA_DEVICE platform::FloatPair Swap(Channels<Variant>& channels, platform::FloatPair pair) const {
    const Group& group = channels.group();
    const uint32_t distance = platform::ThreadIndex();
    const uint32_t epoch = rounds_ | kFirstEpoch;
    uint64_t* outbox =
        group.control->teams[platform::BlockIndex() ^ distance].packets[epoch & 1][distance];
    const uint64_t flag = uint64_t{epoch} << 32;
    platform::StoreFlag(outbox, flag | platform::BitCast<uint32_t>(pair.low));
    platform::StoreFlag(outbox + 1, flag | platform::BitCast<uint32_t>(pair.high));
    platform::StoreFlag(&Own(group).rounds[distance], rounds_ + 1);

    const uint64_t* inbox = Own(group).packets[epoch & 1][distance];
    uint64_t low, high;
    Wait wait;
    do {
      low = platform::LoadFlag(inbox);
      high = platform::LoadFlag(inbox + 1);
    } while ((low >> 32 != epoch || high >> 32 != epoch) &&
             channels.template KeepWaiting<Awaited::kTeam>(wait));
    return {platform::BitCast<float>(static_cast<uint32_t>(low)),
            platform::BitCast<float>(static_cast<uint32_t>(high))};
  }

 private:
  static JRA_DEVICE TeamState& Own(const Group& group) {
    return group.control->teams[platform::BlockIndex()];
  }

  uint32_t size_;
  uint32_t rounds_ = 0;
};

}  // namespace jra
