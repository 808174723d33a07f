// How the host reduces bulk data: where it lies, a stretch of whole words at a time.
#pragma once
#if defined(JRA_PLATFORM_HOST)

#include "kernels/shards.h"
#include "protocol/rounds.h"

namespace jra {

struct Stretch {
  const std::byte* inputs[kMaxRanks];  // by rank
  uint32_t ranks;
  std::byte* output;  // may be one of the inputs
  uint32_t bytes;
  Reduction reduction;
};

void ReduceStretch(const Stretch& stretch);

// The work of Chunk::ReduceAll, between the headers and the end of the round.
template <typename Transport, bool kForward, typename Fit, typename Buffers>
JRA_DEVICE void ReduceStretches(Channels<Fit>& channels, Buffers buffers, uint32_t first,
                                uint32_t count, const Reduction& reduction) {
  using Word = typename Transport::Word;
  Round<Transport, Fit> round(channels);
  const Group& group = round.group();
  const auto input = buffers.Input();
  const auto output = buffers.Output();
  Stretch stretch = {.ranks = group.size, .reduction = reduction};
  for (uint32_t index = 0; index < count;) {
    const auto from = input.SpanAt(group.rank, first + index);
    const auto to = output.SpanAt(group.rank, first + index);
    const uint32_t whole = Min(count - index, Min(from.words, to.words));
    Word ragged;  // stands in for a word that is not whole in both buffers
    if (!whole) ragged = input.Load(group.rank, first + index);
    stretch.inputs[group.rank] = whole ? from.address : reinterpret_cast<std::byte*>(&ragged);
    stretch.output = whole ? to.address : reinterpret_cast<std::byte*>(&ragged);
    const uint32_t words = whole ? whole : 1;
    stretch.bytes = words * Word::kBytes;
    ForEachPeer<Fit>(group, AllPeers{}, [&](uint32_t peer) JRA_LAMBDA {
      stretch.inputs[RankOf(group, peer)] =
          Transport::From(group, peer, channels.epoch(peer), index);
    });
    ReduceStretch(stretch);
    if (!whole) output.Store(group.rank, first + index, ragged);
    if constexpr (kForward) {
      for (uint32_t i = 0; i < words; ++i) {
        round.SendAhead(index + i, platform::LoadData<Word>(stretch.output + i * Word::kBytes));
      }
    }
    index += words;
  }
}

}  // namespace jra

#endif
