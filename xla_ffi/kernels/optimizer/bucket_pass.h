// Makes a kernel of the work that an optimizer does on a tile. For each chunk of a block's tiles:
//
//   1. every rank sends each peer that peer's slices of its gradients;
//   2. it sums what it received in rank order, does the work, and sends the new weights ahead;
//   3. it puts the weights that it received into its parameters.
//
// A pass leaves out the rounds that it has no use for. One thread reads and writes a position, so
// everything is updated in place.
#pragma once

#include "kernels/catalogue.h"
#include "kernels/optimizer/leaf_sums.h"
#include "kernels/optimizer/tile.h"

namespace jra {

// What a kind of work needs and makes. Each overrides what differs.
struct Work {
  static constexpr bool kTakesGradient = false;
  static constexpr bool kWritesMoments = false;
  static constexpr bool kWritesMaster = false;
  static constexpr bool kYieldsWeights = false;
  static constexpr bool kSums = false;
  static constexpr bool kOwnFirstSum = false;
};

template <typename Part>
JRA_DEVICE Part LoadFactors(const BucketArguments& bucket, size_t offset) {
  return platform::LoadData<Part>(bucket.factors + offset);
}

JRA_DEVICE FlowFactors FlowOf(const BucketArguments& bucket) {
  return LoadFactors<FlowFactors>(bucket, offsetof(Factors, flow));
}

template <typename Job, typename Transport = Bulk>
class BucketPass {
 public:
  using Arguments = BucketArguments;

  static JRA_DEVICE void Run(const Arguments& arguments) {
    JRA_SHARED LeafSums sums;
    Channels<AnyCall> channels(arguments.group);
    const bool skips = platform::Uniform(FlowOf(arguments).skips != 0);
    if constexpr (Job::kSums) sums.Clear(arguments.leaves);
    if (channels.Agree() && !skips) {
      JRA_NO_UNROLL
      for (uint32_t first = Begin(arguments); first < End(arguments); first += kChunkTiles) {
        if (!RunChunk(channels, {arguments, first}, sums)) break;
      }
      if constexpr (Job::kSums) {
        if (!channels.failed()) sums.Share<Job>(channels, arguments);
      }
    } else if constexpr (Job::kSums) {
      LeafSums::Fill(platform::Reread(arguments), 0);
    }
    if (JRA_RARELY(!channels.Close())) Poison(arguments);
  }

 private:
  // As many tiles as fit a bank, and equally many for each wave.
  static constexpr uint32_t kTileBytes = kTileElements * sizeof(float);
  static constexpr uint32_t kChunkTiles = platform::kBulkRegionBytes / kTileBytes / kWaves * kWaves;

  static JRA_DEVICE uint32_t Begin(const Arguments& arguments) {
    return platform::BlockIndex() * platform::Reread(arguments).block_tiles;
  }

  static JRA_DEVICE uint32_t End(const Arguments& arguments) {
    const Arguments& fresh = platform::Reread(arguments);
    return Min((platform::BlockIndex() + 1) * fresh.block_tiles, fresh.tiles);
  }

  struct Chunk {
    const Arguments& arguments;
    uint32_t first;

    // Calls `visit(tile, its index in a bank)` for this wave's tiles.
    template <typename Visit>
    JRA_DEVICE void ForEachTile(Visit visit) const {
      JRA_NO_UNROLL
      for (uint32_t turn = 0; turn < kChunkTiles; turn += kWaves) {
        const uint32_t index = turn + WaveIndex();
        if (first + index < End(arguments)) visit(Tile(arguments, first + index), index);
      }
    }
  };

  static JRA_DEVICE TileView<Home::kBank> InRegion(std::byte* bank, uint32_t index,
                                                   const Tile& tile, Element wire) {
    return {bank + index * kTileBytes, wire, 0, tile.count()};
  }

  // The block agrees that it has not failed, so every thread may send.
  static JRA_DEVICE bool RunChunk(Channels<AnyCall>& channels, Chunk chunk, LeafSums& sums) {
    const auto scatters = [&]() JRA_LAMBDA {
      return Job::kTakesGradient && platform::Reread(chunk.arguments).scatters;
    };
    if (scatters()) {
      Scatter(channels, chunk);
      if (!Transport::AwaitPeers(channels)) return false;
    }
    chunk.ForEachTile([&](const Tile& tile, uint32_t index) JRA_LAMBDA {
      Values values;
      if constexpr (Job::kTakesGradient) {
        values = scatters() ? SumOverRanks(channels, tile, index)
                            : tile.InShard(tile.bucket().reduced).Read();
        values = Scaled(values, FlowOf(tile.bucket()).after);
      }
      Job::Apply(tile, values, sums);
      if constexpr (Job::kYieldsWeights)
        Publish(PeerRegions(channels, scatters()), tile, index, values);
    });
    if (scatters() && !channels.EndRound()) return false;
    if (!Job::kYieldsWeights || !platform::Reread(chunk.arguments).gathers) return true;
    if (!Transport::AwaitPeers(channels)) return false;
    Gather(channels, chunk);
    return channels.EndRound();
  }

  static JRA_DEVICE void Scatter(const Channels<AnyCall>& channels, Chunk chunk) {
    const PeerRegions regions(channels);
    chunk.ForEachTile([&](const Tile& tile, uint32_t index) JRA_LAMBDA {
      const float factor = FlowOf(tile.bucket()).before;
      regions.ForEachPeer([&](uint32_t peer, uint32_t rank) JRA_LAMBDA {
        const Values values = Scaled(tile.Gradient(rank).Read(), factor);
        InRegion(regions.To(peer), index, tile, tile.bucket().gradient_wire).Write(values);
      });
    });
  }

  // This rank's part is rounded like those that travel, so the sum does not depend on the owner.
  static JRA_DEVICE Values SumOverRanks(const Channels<AnyCall>& channels, const Tile& tile,
                                        uint32_t index) {
    const PeerRegions regions(channels);
    const float factor = FlowOf(tile.bucket()).before;
    Values sum = {};
    regions.InRankOrder([&](uint32_t peer) JRA_LAMBDA {
      const Element wire = tile.bucket().gradient_wire;
      const Packed packed =
          peer == kNoPeer
              ? Packed::Of(Scaled(tile.Gradient(channels.group().rank).Read(), factor), wire)
              : InRegion(regions.From(peer), index, tile, wire).Load();
      const Values part = packed.As(wire);
      ForEachValue([&](uint32_t i) JRA_LAMBDA { sum.at[i] += part.at[i]; });
    });
    return sum;
  }

  // This rank's parameters get what travelled too, so that all ranks have the same bits.
  static JRA_DEVICE void Publish(const PeerRegions& regions, const Tile& tile, uint32_t index,
                                 const Values& weights) {
    if (Job::kWritesMaster && tile.bucket().master) {
      tile.InShard(tile.bucket().master).Write(weights);
    }
    if (!tile.bucket().gathers) return;
    const Element wire = tile.bucket().parameter_wire;
    const Packed packed = Packed::Of(weights, wire);
    regions.ForEachPeer([&](uint32_t peer, uint32_t) JRA_LAMBDA {
      InRegion(regions.To(peer), index, tile, wire).Store(packed);
    });
    tile.Parameter(tile.bucket().group.rank).Write(packed.As(wire));
  }

  static JRA_DEVICE void Gather(const Channels<AnyCall>& channels, Chunk chunk) {
    const PeerRegions regions(channels);
    chunk.ForEachTile([&](const Tile& tile, uint32_t index) JRA_LAMBDA {
      regions.ForEachPeer([&](uint32_t peer, uint32_t rank) JRA_LAMBDA {
        const Element wire = tile.bucket().parameter_wire;
        const Values weights = InRegion(regions.From(peer), index, tile, wire).Read();
        tile.Parameter(rank).Write(weights);
      });
    });
  }

  // Fills this block's part of every result with NaN.
  static JRA_DEVICE void Poison(const Arguments& arguments) {
    Packed nan;  // in every type
    ForEachValue([&](uint32_t i) JRA_LAMBDA { nan.lanes[i] = 0x7fff7fff; });
    JRA_NO_UNROLL
    for (uint32_t index = Begin(arguments) + WaveIndex(); index < End(arguments); index += kWaves) {
      const Tile tile(arguments, index);
      if (tile.bucket().kept) tile.InShard(tile.bucket().kept).Store(nan);
      if (Job::kWritesMaster && tile.bucket().master) tile.InShard(tile.bucket().master).Store(nan);
      if constexpr (Job::kWritesMoments) {
        tile.Mu().Store(nan);
        tile.Nu().Store(nan);
      }
      if constexpr (Job::kYieldsWeights) {
        JRA_NO_UNROLL
        for (uint32_t rank = 0; tile.bucket().gathers && rank < tile.bucket().group.size; ++rank) {
          tile.Parameter(rank).Store(nan);
        }
      }
    }
    if constexpr (Job::kSums) {
      LeafSums::Fill(platform::Reread(arguments), platform::BitCast<float>(nan.lanes[0]));
    }
  }
};

}  // namespace jra
