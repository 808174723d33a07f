// Two sums of squares for each leaf, over a block's tiles on all ranks. They are added in a fixed
// order, so every rank gets the same bits in every run.
#pragma once

#include <type_traits>

#include "kernels/optimizer/peer_regions.h"
#include "kernels/optimizer/tile_view.h"

namespace jra {

inline constexpr uint32_t kWaves = platform::kMaxThreads / platform::kWaveSize;

// Over the whole wave.
JRA_DEVICE float SumOfSquares(const Values& values) {
  constexpr uint32_t kChains = platform::kIsGpu ? 2 : 8;
  float chains[kChains] = {};
  JRA_UNROLL
  for (uint32_t first = 0; first < kThreadElements; first += kChains) {
    JRA_UNROLL
    for (uint32_t i = 0; i < kChains; ++i) chains[i] += values.at[first + i] * values.at[first + i];
  }
  float sum = 0;
  JRA_UNROLL
  for (const float chain : chains) sum += chain;
  const uint32_t lane = platform::Recompute(platform::ThreadIndex()) % platform::kWaveSize;
  JRA_UNROLL
  for (uint32_t distance = platform::kWaveSize / 2; distance > 0; distance /= 2) {
    sum += platform::FromLane(sum, lane ^ distance);
  }
  return sum;
}

// Lies in shared memory.
class LeafSums {
 public:
  // A barrier must follow.
  JRA_DEVICE void Clear(uint32_t leaves) {
    ForEachLeaf(leaves, [&](uint32_t leaf) JRA_LAMBDA {
      JRA_UNROLL
      for (uint32_t wave = 0; wave < kWaves; ++wave) of_waves_[wave][leaf] = {0, 0};
    });
  }

  // All lanes of a wave bring the same numbers.
  JRA_DEVICE void Add(uint32_t leaf, float first, float second) {
    if (platform::ThreadIndex() % platform::kWaveSize != 0) return;
    Pair& pair = of_waves_[WaveIndex()][leaf];
    pair = {pair.first + first, pair.second + second};
  }

  // One round. With Job::kOwnFirstSum, the first of each pair stays this rank's own.
  template <typename Job>
  JRA_DEVICE void Share(Channels<AnyCall>& channels, const BucketArguments& arguments) const {
    platform::BlockBarrier();
    const PeerRegions regions(channels);
    ForEachLeaf(platform::Reread(arguments).leaves, [&](uint32_t leaf) JRA_LAMBDA {
      const platform::FloatPair own = OfBlock(leaf);
      regions.ForEachPeer([&](uint32_t peer, uint32_t) JRA_LAMBDA {
        platform::StoreData(regions.To(peer) + leaf * sizeof(own), own);
      });
    });
    if (Bulk::AwaitPeers(channels)) {
      ForEachLeaf(platform::Reread(arguments).leaves, [&](uint32_t leaf) JRA_LAMBDA {
        const platform::FloatPair own = OfBlock(leaf);
        platform::FloatPair total = {0, 0};
        regions.InRankOrder([&](uint32_t peer) JRA_LAMBDA {
          platform::FloatPair part = own;
          if (peer != kNoPeer) {
            part = platform::LoadData<platform::FloatPair>(regions.From(peer) + leaf * sizeof(own));
          }
          total = {total.low + part.low, total.high + part.high};
        });
        Store(platform::Reread(arguments), leaf,
              {Job::kOwnFirstSum ? own.low : total.low, total.high});
      });
    }
    channels.EndRound();
  }

  static JRA_DEVICE void Fill(const BucketArguments& arguments, float value) {
    ForEachLeaf(arguments.leaves,
                [&](uint32_t leaf) JRA_LAMBDA { Store(arguments, leaf, {value, value}); });
  }

 private:
  // The host's only wave adds up all tiles of a leaf, which is too many for float32.
  using Sum = std::conditional_t<platform::kIsGpu, float, double>;
  struct Pair {
    Sum first, second;
  };

  template <typename Visit>
  static JRA_DEVICE void ForEachLeaf(uint32_t leaves, Visit visit) {
    JRA_NO_UNROLL
    for (uint32_t leaf = platform::Recompute(platform::ThreadIndex()); leaf < leaves;
         leaf += platform::kMaxThreads) {
      visit(leaf);
    }
  }

  static JRA_DEVICE void Store(const BucketArguments& arguments, uint32_t leaf,
                               platform::FloatPair pair) {
    const uint32_t index = platform::BlockIndex() * arguments.leaves + leaf;
    platform::StoreData(arguments.sums + index * sizeof(pair), pair);
  }

  JRA_DEVICE platform::FloatPair OfBlock(uint32_t leaf) const {
    Pair total = {0, 0};
    JRA_UNROLL
    for (uint32_t wave = 0; wave < kWaves; ++wave) {
      const Pair pair = of_waves_[wave][leaf];
      total = {total.first + pair.first, total.second + pair.second};
    }
    return {static_cast<float>(total.first), static_cast<float>(total.second)};
  }

  Pair of_waves_[kWaves][kMaxLeaves];
};

}  // namespace jra
