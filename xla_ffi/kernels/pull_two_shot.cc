// Every rank sums one slice of all buffers, and its peers then get that sum from it. A peer's sum
// proves that it has finished reading, so no closing round is needed.

#include "kernels/pull.h"

namespace jra {

// The sums wait in the pool's scratch, whose halves take turns as a channel's banks do. The last
// half is free again after the next call's opening round, if that is with the same ranks: so this
// is only for the pool's whole group.
struct TwoShotBulkSum {
  using Transport = Bulk;
  using Word = Bulk::Word;
  static constexpr Split kInput = Split::kSlices;
  static constexpr Split kOutput = Split::kSlices;

  template <typename Fit, typename Puller>
  static JRA_DEVICE void Run(Channels<Fit>& channels, const Puller& puller) {
    uint32_t half = platform::BlockIndex() * 2 * kScratchHalfBytes;
    uint32_t first = puller.begin();
    JRA_NO_UNROLL
    do {
      const uint32_t count = Min(puller.end() - first, kScratchHalfBytes / Word::kBytes);
      SumOwnSlice(puller, first, count, half);
      if (Bulk::AwaitPeers(channels)) ReadOtherSlices(puller, first, count, half);
      first += count;
      half ^= kScratchHalfBytes;
    } while (channels.EndRound() && first < puller.end());
  }

  template <typename Puller>
  static JRA_DEVICE void SumOwnSlice(const Puller& puller, uint32_t first, uint32_t count,
                                     uint32_t half) {
    const uint32_t own = puller.arguments().group.rank;
    const auto output = puller.Output();
    std::byte* scratch = puller.OwnPool() + half;
    puller.ReadSums(first, count, [&](uint32_t index, const Word& sum) JRA_LAMBDA {
      platform::StoreData(scratch + index * Word::kBytes, sum);
      output.Store(own, first + index, sum);
    });
  }

  template <typename Puller>
  static JRA_DEVICE void ReadOtherSlices(const Puller& puller, uint32_t first, uint32_t count,
                                         uint32_t half) {
    const uint32_t own = puller.arguments().group.rank;
    const auto output = puller.Output();
    puller.ForEachColumn(
        count,
        [&](uint32_t index, auto& column) JRA_LAMBDA {
          puller.ForEachRank([&](uint32_t rank) JRA_LAMBDA {
            const std::byte* sum = puller.PoolOf(rank) + (half + index * Word::kBytes);
            if (rank != own) column.words[rank] = platform::LoadData<Word>(sum);
          });
        },
        [&](uint32_t index, const auto& column) JRA_LAMBDA {
          puller.ForEachRank([&](uint32_t rank) JRA_LAMBDA {
            if (rank != own) output.Store(rank, first + index, column[rank]);
          });
        });
  }
};

// The sums are pushed as packets, which need no fence.
struct TwoShotPacketsSum {
  using Transport = Packets;
  using Word = Packets::Word;
  static constexpr Split kInput = Split::kSlices;
  static constexpr Split kOutput = Split::kSlices;

  template <typename Puller>
  struct Buffers {
    const Puller& puller;
    JRA_DEVICE auto Input() const { return puller.Output(); }  // A gather without kOwn reads none.
    JRA_DEVICE auto Output() const { return puller.Output(); }
  };

  template <typename Fit, typename Puller>
  static JRA_DEVICE void Run(Channels<Fit>& channels, const Puller& puller) {
    uint32_t first = puller.begin();
    JRA_NO_UNROLL
    do {
      const uint32_t count = Min(puller.end() - first, Packets::kCapacity);
      Round<Packets, Fit> round(channels);
      const auto output = puller.Output();
      puller.ReadSums(first, count, [&](uint32_t index, const Word& sum) JRA_LAMBDA {
        round.Send(AllPeers{}, index, [&](uint32_t) JRA_LAMBDA { return sum; });
        output.Store(round.group().rank, first + index, sum);
      });
      Chunk<Packets, Fit, Buffers<Puller>> chunk(channels, {puller}, first, count);
      if (!chunk.template Gather</*kOwn=*/false>()) break;
      first += count;
    } while (first < puller.end());
  }
};

PullKernel PullTwoShotBulkKernel() { return MakePullKernel<TwoShotBulkSum>("two_shot_bulk"); }
PullKernel PullTwoShotPacketsKernel() {
  return MakePullKernel<TwoShotPacketsSum>("two_shot_packets");
}

}  // namespace jra
