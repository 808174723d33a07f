// The words of every shard that one block moves in one round, and the steps that algorithms take on
// them. The same thread reads and writes a position, so a result may overwrite its input.
#pragma once

#include <type_traits>

#include "kernels/loops.h"
#include "kernels/reduce.h"
#include "kernels/shards.h"
#include "kernels/stretch.h"
#include "protocol/rounds.h"

namespace jra {

// Buffers::Input() and Output() return something like a ShardAccess. Each step asks again, so that
// their fields do not occupy registers in between.
template <typename Transport, typename Fit, typename Buffers>
class Chunk {
 public:
  using Word = typename Transport::Word;
  using Row = jra::Row<Word, Fit::kPeers>;

  JRA_DEVICE Chunk(Channels<Fit>& channels, Buffers buffers, uint32_t first, uint32_t count)
      : channels_(channels), buffers_(buffers), first_(first), count_(count) {}

  // Sends this rank's input to each of `peers`.
  template <typename Peers = AllPeers>
  JRA_DEVICE void Broadcast(Peers peers = {}) {
    Round<Transport, Fit> round(channels_);
    const auto input = buffers_.Input();
    ForEachToSend<kWordsInFlight, Word>(
        [&](uint32_t index, Word& word) JRA_LAMBDA { word = input.Load(0, first_ + index); },
        [&](uint32_t index, const Word& word) JRA_LAMBDA {
          round.Send(peers, index, [&](uint32_t) JRA_LAMBDA -> const Word& { return word; });
        });
  }

  // Sends each peer its own shard of the input.
  JRA_DEVICE void Scatter() {
    Round<Transport, Fit> round(channels_);
    const auto input = buffers_.Input();
    ForEachToSend<kRowsInFlight, Row>(
        [&](uint32_t index, Row& row) JRA_LAMBDA {
          ForEachPeer<Fit>(round.group(), AllPeers{}, [&](uint32_t peer) JRA_LAMBDA {
            row.peers[peer] = input.Load(RankOf(round.group(), peer), first_ + index);
          });
        },
        [&](uint32_t index, const Row& row) JRA_LAMBDA {
          round.Send(AllPeers{}, index,
                     [&](uint32_t peer) JRA_LAMBDA -> const Word& { return row.peers[peer]; });
        });
  }

  // The steps below end the round, and return false after a fault.

  // Puts what each peer sent into its shard of the output, and this rank's input too. With
  // kForwarded, it is what they sent ahead, and this rank's shard is there already.
  template <bool kForwarded = false>
  JRA_DEVICE bool Gather() {
    return Receive<!kForwarded,
                   std::conditional_t<kForwarded, typename Transport::Ahead, Transport>>(
        AllPeers{}, [](auto& round, const Row& row, uint32_t, auto write) JRA_LAMBDA {
          if constexpr (!kForwarded) write(round.group().rank, row.own);
          ForEachPeer<Fit>(round.group(), AllPeers{}, [&](uint32_t peer) JRA_LAMBDA {
            write(RankOf(round.group(), peer), row.peers[peer]);
          });
        });
  }

  // Puts the reduction of what all ranks sent into this rank's shard of the output, and with
  // kForward sends it to every peer in the next round.
  template <bool kForward = false>
  JRA_DEVICE bool ReduceAll(const Reduction& reduction) {
#if defined(JRA_PLATFORM_HOST)
    if constexpr (!Transport::kPolled) {
      if (Transport::AwaitPeers(channels_)) {
        ReduceStretches<Transport, kForward>(channels_, buffers_, first_, count_, reduction);
      }
      return channels_.EndRound();
    }
#endif
    return Receive<true>(
        AllPeers{}, [&](auto& round, const Row& row, uint32_t index, auto write) JRA_LAMBDA {
          const Group& group = round.group();
          const Word result = Reduce(platform::Reread(reduction),
                                     InRankOrder(row, group.rank, Fit::PeerCount(group)));
          if constexpr (kForward) round.SendAhead(index, result);
          write(group.rank, result);
        });
  }

  // Puts what one peer sent into the output. With no peer, that is this rank's input or zeros.
  JRA_DEVICE bool Take(OnePeer source, bool keeps_own) {
    return Receive<true>(source, [&](auto& round, const Row& row, uint32_t, auto write) JRA_LAMBDA {
      Word word = {};
      if (keeps_own) word = row.own;
      ForEachPeer<Fit>(round.group(), source,
                       [&](uint32_t peer) JRA_LAMBDA { word = row.peers[peer]; });
      write(0, word);
    });
  }

 private:
  static constexpr bool kBatched = platform::kIsGpu && !Fit::kRagged && !Transport::kPolled;
  static constexpr uint32_t kWordsInFlight = kBatched ? 4 : 1;
  static constexpr uint32_t kRowsInFlight = kBatched ? kMaxRanks / (Fit::kPeers + 1) : 1;

  template <bool kOwn, typename Kind = Transport, typename Peers, typename Use>
  JRA_DEVICE bool Receive(Peers peers, Use use) {
    if (Kind::AwaitPeers(channels_)) {
      Round<Kind, Fit> round(channels_);
      const auto input = buffers_.Input();
      const auto output = buffers_.Output();
      Row rows[kRowsInFlight];
      Batches(
          rows, count_,
          [&](uint32_t index, Row& row) JRA_LAMBDA {
            if constexpr (kOwn) row.own = input.Load(round.group().rank, first_ + index);
            round.Receive(peers, index, row.peers);
          },
          [&](uint32_t index, const Row& row) JRA_LAMBDA {
            use(round, row, index, [&](uint32_t rank, const Word& word) JRA_LAMBDA {
              output.Store(rank, first_ + index, word);
            });
          });
    }
    return channels_.EndRound();
  }

  template <uint32_t kBatch, typename Item, typename Load, typename Use>
  JRA_DEVICE void ForEachToSend(Load load, Use use) const {
    if constexpr (platform::kIsGpu && !Fit::kRagged) {
      EagerBatches<kBatch, Item>(count_, load, use);
    } else {
      Item items[kBatch];
      Batches(items, count_, load, use);
    }
  }

  Channels<Fit>& channels_;
  Buffers buffers_;
  uint32_t first_;
  uint32_t count_;
};

}  // namespace jra
