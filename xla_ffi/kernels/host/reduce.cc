// A loop for each combiner, which keeps its values in registers. With the choice inside the loop,
// as on a GPU, the host's compiler takes every word through the stack three times.
#if defined(JRA_PLATFORM_HOST)

#include "kernels/host/reduce.h"

#include <array>
#include <utility>

#include "kernels/common/reduce.h"
#include "platform/host_f16.h"

namespace jra {
namespace {

// One vector register of each rank's input.
template <uint32_t kRanks>
struct Pieces {
  using Word = jra::Word<32>;
  static constexpr uint32_t kMaxSize = kRanks;

  JRA_DEVICE uint32_t size() const { return kRanks == 2 ? 2 : spans.ranks; }
  JRA_DEVICE Word operator[](uint32_t rank) const {
    return platform::LoadData<Word>(spans.inputs[rank] + offset);
  }

  const Spans& spans;
  size_t offset;
};

template <Combiner kCombiner, uint32_t kRanks>
struct Loop {
  using Arguments = Spans;

  static JRA_DEVICE void Run(const Spans& arguments) {
    const Spans spans = arguments;  // As far as the compiler knows, a store could change those.
    const Reduction reduction = {kCombiner, spans.reduction.ordering};
    for (size_t offset = 0; offset < spans.bytes; offset += Pieces<kRanks>::Word::kBytes) {
      platform::StoreData(spans.output + offset, Reduce(reduction, Pieces<kRanks>{spans, offset}));
    }
  }
};

template <uint32_t kRanks>
struct Loop<Combiner::kSumFloat16, kRanks> {
  using Arguments = Spans;

  static JRA_DEVICE void Run(const Spans& spans) {
    constexpr uint32_t kMostValues = 1024;
    for (uint32_t offset = 0; offset < spans.bytes; offset += 2 * kMostValues) {
      const uint32_t count = Min(kMostValues, (spans.bytes - offset) / 2);
      alignas(64) float sums[kMostValues], next[kMostValues];
      platform::WidenF16s(spans.inputs[0] + offset, sums, count);
      for (uint32_t rank = 1; rank < spans.ranks; ++rank) {
        platform::WidenF16s(spans.inputs[rank] + offset, next, count);
        for (uint32_t i = 0; i < count; ++i) sums[i] += next[i];
      }
      platform::RoundToF16s(sums, spans.output + offset, count);
    }
  }
};

template <uint32_t kRanks, size_t... kCombiners>
auto LoopsOf(std::index_sequence<kCombiners...>) {
  return std::array{platform::Entry<Loop<Combiner{kCombiners}, kRanks>>()...};
}

constexpr std::make_index_sequence<static_cast<size_t>(Combiner::kExtreme64) + 1> kEveryCombiner;
const auto kForTwo = LoopsOf<2>(kEveryCombiner);
const auto kForAny = LoopsOf<kMaxRanks>(kEveryCombiner);

}  // namespace

void ReduceSpans(const Spans& spans) {
  const auto& loops = spans.ranks == 2 ? kForTwo : kForAny;
  platform::Call(loops.at(static_cast<size_t>(spans.reduction.combiner)), &spans);
}

}  // namespace jra

#endif
