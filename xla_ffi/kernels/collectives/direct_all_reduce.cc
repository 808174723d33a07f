// All-reduces that stage nothing. In one shot, every rank reduces all of the operands. In two, it
// reduces one slice of them, and then copies each other slice from the result of its rank.

#include "kernels/common/operand_reads.h"

namespace jra {

// Words [begin, end) of each rank's shard. The last slices can reach past the buffer.
template <typename Variant>
class Slices {
 public:
  using Word = Bulk::Word;
  using Row = jra::Row<Word, Variant::kPeers>;

  JRA_DEVICE Slices(const CollectiveArguments& arguments, uint32_t begin, uint32_t end)
      : arguments_(platform::Reread(arguments)), begin_(begin), count_(end - begin) {}

  JRA_DEVICE void ReduceOwn(PeerBuffers<Variant> inputs) const {
    const Group& group = arguments_.group;
#if defined(JRA_PLATFORM_HOST)
    const uint32_t first = Start(group.rank);
    Spans spans = {.ranks = group.size,
                   .output = arguments_.output.base + first,
                   .bytes = Start(group.rank, count_) - first,
                   .reduction = arguments_.reduction};
    spans.inputs[group.rank] = arguments_.input.base + first;
    ForEachPeer<Variant>(group, AllPeers{}, [&](uint32_t peer) JRA_LAMBDA {
      spans.inputs[RankOf(group, peer)] = inputs.of[peer] + first;
    });
    ReduceSpans(spans);
#else
    Row rows[kRowsInFlight];
    Batches(
        rows, count_,
        [&](uint32_t index, Row& row) JRA_LAMBDA {
          row.own = Load(arguments_.input.base, group.rank, index);
          JRA_UNROLL
          for (uint32_t peer = 0; peer < Variant::kPeers; ++peer) {
            row.peers[peer] = Load(inputs.of[peer], group.rank, index);
          }
          Started(row);
        },
        [&](uint32_t index, const Row& row) JRA_LAMBDA {
          const InRankOrder words(row, group.rank, Variant::PeerCount(group));
          Store(group.rank, index, Reduce(platform::Reread(arguments_.reduction), words));
        });
#endif
  }

  JRA_DEVICE void CopyOthers(PeerBuffers<Variant> outputs) const {
    const Group& group = arguments_.group;
#if defined(JRA_PLATFORM_HOST)
    ForEachPeer<Variant>(group, AllPeers{}, [&](uint32_t peer) JRA_LAMBDA {
      const uint32_t rank = RankOf(group, peer), first = Start(rank);
      __builtin_memcpy(arguments_.output.base + first, outputs.of[peer] + first,
                       Start(rank, count_) - first);
    });
#else
    Row rows[kRowsInFlight];
    Batches(
        rows, count_,
        [&](uint32_t index, Row& row) JRA_LAMBDA {
          JRA_UNROLL
          for (uint32_t peer = 0; peer < Variant::kPeers; ++peer) {
            row.peers[peer] = Load(outputs.of[peer], RankOf(group, peer), index);
          }
          Started(row);
        },
        [&](uint32_t index, const Row& row) JRA_LAMBDA {
          ForEachPeer<Variant>(group, AllPeers{}, [&](uint32_t peer) JRA_LAMBDA {
            Store(RankOf(group, peer), index, row.peers[peer]);
          });
        });
#endif
  }

 private:
  static constexpr uint32_t kRowsInFlight =
      kIsAligned<Variant> ? kMaxRanks / (Variant::kPeers + 1) : 1;

  // Where a word lies, or the buffer's end if it lies past that.
  JRA_DEVICE uint32_t Start(uint32_t rank, uint32_t index = 0) const {
    const Shards& shards = arguments_.input;
    const uint32_t offset = rank * shards.shard_stride + (begin_ + index) * Word::kBytes;
    return kIsAligned<Variant> ? offset : Min(offset, shards.buffer_bytes);
  }

  JRA_DEVICE bool Exists(uint32_t offset) const {
    return kIsAligned<Variant> || offset < arguments_.input.buffer_bytes;
  }

  JRA_DEVICE Word Load(const std::byte* buffer, uint32_t rank, uint32_t index) const {
    const uint32_t offset = Start(rank, index);
    return platform::LoadData<Word>(buffer + (Exists(offset) ? offset : 0));
  }

  JRA_DEVICE void Store(uint32_t rank, uint32_t index, const Word& word) const {
    const uint32_t offset = Start(rank, index);
    if (Exists(offset)) platform::StoreData(arguments_.output.base + offset, word);
  }

  // Otherwise the compiler may use one peer's word before it asks the next peer.
  static JRA_DEVICE void Started(Row& row) {
    if constexpr (kIsAligned<Variant>) {
      platform::StartLoads();
    } else {
      JRA_UNROLL
      for (Word& word : row.peers) platform::UseFromHere(word);
    }
  }

  const CollectiveArguments& arguments_;
  uint32_t begin_;
  uint32_t count_;
};

struct OneShotDirectAllReduce {
  static constexpr Split kInput = Split::kWhole;
  static constexpr Split kOutput = Split::kWhole;
  static constexpr bool kReadsResults = false;

  template <typename Variant>
  static JRA_DEVICE bool Run(Channels<Variant>&, const CollectiveArguments& arguments,
                             const PeerBuffers<Variant>& inputs, const PeerBuffers<Variant>&,
                             uint32_t begin, uint32_t end) {
    Slices<Variant>(arguments, begin, end).ReduceOwn(inputs);
    return true;
  }
};

struct TwoShotDirectAllReduce {
  static constexpr Split kInput = Split::kSlices;
  static constexpr Split kOutput = Split::kSlices;
  static constexpr bool kReadsResults = true;

  template <typename Variant>
  static JRA_DEVICE bool Run(Channels<Variant>& channels, const CollectiveArguments& arguments,
                             const PeerBuffers<Variant>& inputs,
                             const PeerBuffers<Variant>& outputs, uint32_t begin, uint32_t end) {
    Slices<Variant>(arguments, begin, end).ReduceOwn(inputs);
    Bulk::AwaitPeers(channels);
    if (!channels.EndRound()) return false;
    Slices<Variant>(arguments, begin, end).CopyOthers(outputs);
    return true;
  }
};

Code OneShotDirectCode() { return MakeOperandReadCode<OneShotDirectAllReduce>(); }
Code TwoShotDirectCode() { return MakeOperandReadCode<TwoShotDirectAllReduce>(); }

}  // namespace jra
