// How a wait ends in a fault, and how a fault reaches the host and the other ranks.
#pragma once

#include "platform/device.h"
#include "protocol/arena.h"
#include "protocol/fault.h"

namespace jra {

JRA_DEVICE uint32_t RankOf(const Group& group, uint32_t peer) {
  return peer + (peer >= group.rank);
}

// Ends every wait on this device, and makes later kernels only fill their results.
JRA_DEVICE void AbortFor(const Group& group, uint32_t kind, uint32_t slot, uint32_t rank) {
  const uint32_t culprit = slot << kFaultPeerSlotShift | rank << kFaultPeerRankShift;
  const uint32_t reporter = group.slot << kFaultReporterSlotShift | group.rank
                                                                        << kFaultReporterRankShift;
  platform::StoreFlag(&group.control->abort,
                      uint64_t{group.signature} << 32 | reporter | culprit | kind);
}

JRA_DEVICE void Abort(const Group& group, uint32_t kind, uint32_t peer) {
  const uint32_t slot = peer == kNoPeer ? group.slot : group.slots[peer];
  const uint32_t rank = peer == kNoPeer ? group.rank : RankOf(group, peer);
  AbortFor(group, kind, slot, rank);
}

// The state of one wait.
struct Wait {
  uint32_t polls = 0;
  uint32_t verdict = 0;  // peer << 16 | beat | FaultKind, if the last look found a reason to end
  uint32_t periods = 0;  // that it has lasted
  uint64_t start = 0;

  // A wait reads the host page only once in a period. Reads of host memory take turns with the
  // GPU's launches, and those of a few hundred waves at every backoff would all but stop these.
  JRA_DEVICE bool IsTimeToLook() {
    const uint64_t now = platform::Clock();
    start = start ? start : now;
    const auto passed = static_cast<uint32_t>((now - start) >> platform::kPeriodBits);
    if (static_cast<int32_t>(passed - periods) <= 0) return false;
    periods = passed;
    return true;
  }

  // The kind of fault with which to give up on `peer`, or 0.
  JRA_DEVICE uint32_t Look(uint64_t timeout, bool departed, uint32_t peer) {
    const bool late = periods > timeout >> (8 + platform::kPeriodBits);
    const uint32_t reason = departed ? static_cast<uint32_t>(FaultKind::kDeparted)
                            : late   ? timeout & (kBeatMask | 0xff)
                                     : 0;
    const uint32_t earlier = verdict;
    verdict = reason ? peer << 16 | reason : 0;
    // It takes two looks, with polls between them: the peer may have sent its data and then left.
    // A late wait also needs a beat between them: the job may be suspended, and then gets more
    // time.
    const uint32_t change = verdict ^ earlier;
    const bool is_sure = (change & ~kBeatMask) == 0 && (change != 0 || (reason & kBeatMask) == 0);
    return is_sure ? reason & 0xff : 0;
  }
};

// A block's last threads tend one peer each. Small calls give their wave no data, so headers travel
// beside the data and cost no hop of their own.
JRA_DEVICE uint32_t TendedPeer() { return platform::ThreadCount() - 1 - platform::ThreadIndex(); }

// For all threads of a block that has failed.
JRA_DEVICE void SpreadFault(const Group& group) {
  platform::FenceWrites();  // The abort word may come from another wave.
  platform::BlockBarrier();
  const uint64_t fault = platform::LoadFlag(&group.control->abort);
  if (TendedPeer() == 0 && platform::LoadFlag(&group.host->fault) == 0) {
    platform::StoreFlag(&group.host->fault, fault);
  }
  JRA_NO_UNROLL
  for (uint32_t peer = TendedPeer(); peer + 1 < group.size; peer += platform::ThreadCount()) {
    platform::StoreFlag(&group.controls[peer]->abort, fault);
  }
}

}  // namespace jra
