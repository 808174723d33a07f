// Combines the ranks' words in rank order. Floats are summed in float32 or wider and rounded once,
// so the result depends on neither the rank, the algorithm nor the platform.
#pragma once

#include "kernels/common/arguments.h"
#include "protocol/word.h"

namespace jra {

// A row, as the words of rank 0, 1, and so on.
template <typename W, uint32_t kPeers>
class InRankOrder {
 public:
  using Word = W;
  static constexpr uint32_t kMaxSize = kPeers + 1;

  JRA_DEVICE InRankOrder(const Row<Word, kPeers>& row, uint32_t own_rank, uint32_t peer_count)
      : row_(row), own_rank_(own_rank), size_(peer_count + 1) {
    if constexpr (platform::kIsGpu) {
      // A choice among references would put the row into memory, so a GPU chooses among values.
      own_rank = platform::Recompute(own_rank);
      JRA_UNROLL
      for (uint32_t rank = 0; rank < kMaxSize; ++rank) {
        JRA_UNROLL
        for (uint32_t lane = 0; lane < Word::kLanes; ++lane) {
          uint32_t bits = row.own.lanes[lane];
          if (rank < kPeers) bits = Choose(rank < own_rank, row.peers[rank].lanes[lane], bits);
          if (rank > 0) bits = Choose(rank > own_rank, row.peers[rank - 1].lanes[lane], bits);
          ordered_[rank].lanes[lane] = bits;
        }
      }
    }
  }

  JRA_DEVICE uint32_t size() const { return size_; }

  JRA_DEVICE const Word& operator[](uint32_t rank) const {
    if constexpr (platform::kIsGpu) return ordered_[rank];
    return rank == own_rank_ ? row_.own : row_.peers[rank - (rank > own_rank_)];
  }

 private:
  static JRA_DEVICE uint32_t Choose(bool first, uint32_t a, uint32_t b) { return first ? a : b; }

  const Row<Word, kPeers>& row_;
  uint32_t own_rank_;
  uint32_t size_;
  Word ordered_[platform::kIsGpu ? kMaxSize : 1];
};

// A format widens two 16-bit floats to float32, and rounds them back.
struct Bf16Format {
  static JRA_DEVICE platform::FloatPair Widen(uint32_t bits) {
    return {platform::BitCast<float>(bits << 16), platform::BitCast<float>(bits & 0xffff0000)};
  }
  static JRA_DEVICE uint32_t Narrow(platform::FloatPair pair) { return platform::PackBf16(pair); }
};

struct F16Format {
  static JRA_DEVICE platform::FloatPair Widen(uint32_t bits) { return platform::UnpackF16(bits); }
  static JRA_DEVICE uint32_t Narrow(platform::FloatPair pair) { return platform::PackF16(pair); }
};

template <typename T, typename Word>
struct Elements {
  static constexpr uint32_t kCount = Word::kBytes / sizeof(T);
  T at[kCount];
};

template <typename Format, typename Words, typename Word = typename Words::Word>
JRA_DEVICE Word SumHalves(const Words& words) {
  float low[Word::kLanes], high[Word::kLanes];
  JRA_UNROLL
  for (uint32_t lane = 0; lane < Word::kLanes; ++lane) {
    const platform::FloatPair pair = Format::Widen(words[0].lanes[lane]);
    low[lane] = pair.low;
    high[lane] = pair.high;
  }
  JRA_UNROLL
  for (uint32_t rank = 1; rank < Words::kMaxSize; ++rank) {
    if (rank >= words.size()) break;
    JRA_UNROLL
    for (uint32_t lane = 0; lane < Word::kLanes; ++lane) {
      const platform::FloatPair pair = Format::Widen(words[rank].lanes[lane]);
      low[lane] += pair.low;
      high[lane] += pair.high;
    }
  }
  Word sum;
  JRA_UNROLL
  for (uint32_t lane = 0; lane < Word::kLanes; ++lane) {
    sum.lanes[lane] = Format::Narrow({low[lane], high[lane]});
  }
  return sum;
}

template <typename T, typename Words, typename Combine, typename Word = typename Words::Word>
JRA_DEVICE Word Fold(const Words& words, Combine combine) {
  using View = Elements<T, Word>;
  View result = platform::BitCast<View>(words[0]);
  JRA_UNROLL
  for (uint32_t rank = 1; rank < Words::kMaxSize; ++rank) {
    if (rank >= words.size()) break;
    const View next = platform::BitCast<View>(words[rank]);
    JRA_UNROLL
    for (uint32_t i = 0; i < View::kCount; ++i) result.at[i] = combine(result.at[i], next.at[i]);
  }
  return platform::BitCast<Word>(result);
}

template <typename T, typename Words, typename Word = typename Words::Word>
JRA_DEVICE Word Sum(const Words& words) {
  return Fold<T>(words, [](T a, T b) JRA_LAMBDA { return a + b; });
}

template <typename Bits, typename Words, typename Word = typename Words::Word>
JRA_DEVICE Word Extreme(const Words& words, const Ordering& ordering) {
  constexpr Bits kAll = static_cast<Bits>(~Bits{0});
  constexpr Bits kMagnitude = kAll >> 1;
  const Bits flip = ordering.flip, flip_if_negative = ordering.flip_if_negative;
  const Bits infinity = ordering.infinity;
  const auto key = [=](Bits bits) JRA_LAMBDA -> Bits {
    const Bits ordered = bits ^ flip ^ (bits > kMagnitude ? flip_if_negative : 0);
    return (bits & kMagnitude) > infinity ? kAll : ordered;
  };
  return Fold<Bits>(words, [=](Bits a, Bits b) JRA_LAMBDA { return key(b) > key(a) ? b : a; });
}

// For kernels that only sum, and need no code for the extremes.
template <typename Words, typename Word = typename Words::Word>
JRA_DEVICE Word SumOfAnyType(Combiner combiner, const Words& words) {
  switch (combiner) {
    case Combiner::kSumBfloat16:
      return SumHalves<Bf16Format>(words);
    case Combiner::kSumFloat16:
      return SumHalves<F16Format>(words);
    case Combiner::kSumFloat32:
      return Sum<float>(words);
    case Combiner::kSumFloat64:
      return Sum<double>(words);
    case Combiner::kSum32:
      return Sum<uint32_t>(words);
    default:
      return Sum<uint64_t>(words);
  }
}

// The type is chosen here, not by a kernel for each: the branch is uniform and costs a few cycles,
// and the build is a tenth of the size.
template <typename Words, typename Word = typename Words::Word>
JRA_DEVICE Word Reduce(const Reduction& reduction, const Words& words) {
  if (!JRA_RARELY(reduction.combiner != Combiner::kSumBfloat16))
    return SumHalves<Bf16Format>(words);
  switch (reduction.combiner) {
    case Combiner::kExtreme16:
      return Extreme<uint16_t>(words, reduction.ordering);
    case Combiner::kExtreme32:
      return Extreme<uint32_t>(words, reduction.ordering);
    case Combiner::kExtreme64:
      return Extreme<uint64_t>(words, reduction.ordering);
    default:
      return SumOfAnyType(reduction.combiner, words);
  }
}

}  // namespace jra
