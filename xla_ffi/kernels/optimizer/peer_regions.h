// A block's bulk regions at its peers and theirs here, for loops over the peers that are not
// unrolled. Such a loop keeps as many loads in flight with 2 ranks as with 8, in one kernel.
#pragma once

#include "protocol/rounds.h"

namespace jra {

JRA_DEVICE uint32_t WaveIndex() {
  return platform::Uniform(platform::ThreadIndex() / platform::kWaveSize);
}

class PeerRegions {
 public:
  // For the current round, or with `ahead` for the next.
  JRA_DEVICE explicit PeerRegions(const Channels<AnyCall>& channels, bool ahead = false)
      : channels_(channels), banks_(ahead ? ~0u : 0) {
    JRA_UNROLL
    for (uint32_t peer = 0; peer < kMaxPeers; ++peer) banks_ ^= (channels.epoch(peer) & 1) << peer;
    banks_ = platform::Uniform(banks_);
  }

  JRA_DEVICE std::byte* To(uint32_t peer) const {
    return Bulk::To(channels_.group(), peer, banks_ >> peer, 0);
  }

  JRA_DEVICE std::byte* From(uint32_t peer) const {
    return Bulk::From(channels_.group(), peer, banks_ >> peer, 0);
  }

  // Calls `visit(peer, its rank)`. Ranks start with different peers, to load them alike. With a
  // link for each peer so do a block's waves, or they would all queue for one link at a time.
  template <typename Visit>
  JRA_DEVICE void ForEachPeer(Visit visit) const {
    const uint32_t peers = channels_.group().size - 1, own = channels_.group().rank;
    uint32_t first = own;
    if constexpr (platform::kHasLinkPerPeer) {
      JRA_NO_UNROLL
      for (first += WaveIndex(); first > peers;) first -= platform::RecomputeUniform(peers);
    }
    JRA_NO_UNROLL
    for (uint32_t turn = first; turn < first + peers; ++turn) {
      const uint32_t peer = turn < peers ? turn : turn - peers;
      visit(peer, peer + (peer >= own));
    }
  }

  // Calls `visit(peer)` in rank order, with kNoPeer in this rank's place.
  template <typename Visit>
  JRA_DEVICE void InRankOrder(Visit visit) const {
    const uint32_t size = channels_.group().size, own = channels_.group().rank;
    JRA_NO_UNROLL
    for (uint32_t rank = 0; rank < size; ++rank) visit(rank == own ? kNoPeer : rank - (rank > own));
  }

 private:
  const Channels<AnyCall>& channels_;
  uint32_t banks_;  // A bit for each peer: a GPU cannot index the epochs in its registers.
};

}  // namespace jra
