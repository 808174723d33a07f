// Makes kernels of an algorithm: its Step, repeated over the chunks that a block owns.
#pragma once

#include <type_traits>

#include "kernels/catalogue.h"
#include "kernels/common/chunk.h"

namespace jra {

// Fills words [first, end) of every shard with a repeating pattern.
template <typename Word, Split kSplit>
JRA_DEVICE void Fill(const Shards& shards, uint32_t ranks, uint32_t first, uint32_t end,
                     uint64_t pattern) {
  const ShardAccess<Word, kSplit, Words::kAny> output(shards);
  Word word;
  JRA_UNROLL
  for (uint32_t lane = 0; lane < Word::kLanes; ++lane) word.lanes[lane] = pattern >> lane % 2 * 32;
  JRA_NO_UNROLL
  for (uint32_t rank = 0; rank < (kSplit == Split::kWhole ? 1 : ranks); ++rank) {
    JRA_NO_UNROLL
    for (uint32_t index = first + platform::ThreadIndex(); index < end;
         index += platform::ThreadCount()) {
      output.Store(rank, index, word);
    }
  }
}

// Moves words [first, end) of every shard, of which there is at least one, until a fault.
template <typename Algorithm, typename Transport, typename Variant, typename Buffers,
          typename Arguments>
JRA_DEVICE void RunChunks(Channels<Variant>& channels, Buffers buffers, const Arguments& arguments,
                          uint32_t first, uint32_t end) {
  JRA_NO_UNROLL
  do {
    const uint32_t count = Min(end - first, Transport::kCapacity);
    Chunk<Transport, Variant, Buffers> chunk(channels, buffers, first, count);
    if (!Algorithm::Step(chunk, arguments)) break;
    first += count;
  } while (first < end);
  if constexpr (Transport::kPulls) {
    channels.template ExchangeHeaders<Fence::kNone>();
    channels.EndRound();
  }
}

template <typename Algorithm, typename Transport, typename Variant>
struct Collective {
  using Arguments = CollectiveArguments;
  using Word = typename Transport::Word;

  // Large messages would drive what the peers are about to pull out of the cache.
  static constexpr Reuse kReuse = Transport::kPulls ? Reuse::kNever : Reuse::kMaybe;

  struct Buffers {
    const Arguments& arguments;
    JRA_DEVICE auto Input() const {
      return ShardAccess<Word, Algorithm::kInput, Variant::kWords, kReuse>(
          platform::Reread(arguments.input));
    }
    JRA_DEVICE auto Output() const {
      return ShardAccess<Word, Algorithm::kOutput, Variant::kWords, kReuse>(
          platform::Reread(arguments.output));
    }
  };

  static JRA_DEVICE void Run(const Arguments& arguments) {
    Channels<Variant> channels(arguments.group);
    // The host launches no block without words, so there is always a round.
    const uint32_t begin = platform::BlockIndex() * arguments.block_words;
    const uint32_t end = Min(begin + arguments.block_words, arguments.shard_words);
    RunChunks<Algorithm, Transport>(channels, Buffers{arguments}, arguments, begin, end);
    if (JRA_RARELY(!channels.Close())) {
      Fill<Word, Algorithm::kOutput>(platform::Reread(arguments.output), channels.group().size,
                                     begin, end, platform::Reread(arguments.poison));
    }
  }
};

template <typename Algorithm, typename Transport,
          template <typename, typename, typename> typename Body = Collective>
Code MakeCode() {
  // The host unrolls nothing over ranks, so more variants would only lengthen its build.
  using Four = std::conditional_t<platform::kIsGpu, Exactly<4>, AnyCall>;
  using Eight = std::conditional_t<platform::kIsGpu, Exactly<8>, AnyCall>;
  return {.for_any = platform::Entry<Body<Algorithm, Transport, AnyCall>>(),
          .for_2 = platform::Entry<Body<Algorithm, Transport, Exactly<2>>>(),
          .for_4 = platform::Entry<Body<Algorithm, Transport, Four>>(),
          .for_8 = platform::Entry<Body<Algorithm, Transport, Eight>>(),
          .word_bytes = Transport::Word::kBytes,
          // With fewer words a block is not worth its start; with more, its stores queue up.
          .min_block_words = Transport::kPolled ? 128 : 256,
          .input = Algorithm::kInput,
          .output = Algorithm::kOutput};
}

template <typename Algorithm, template <typename, typename, typename> typename Body = Collective>
PushingCode MakePushingCode() {
  return {MakeCode<Algorithm, Packets, Body>(), MakeCode<Algorithm, Bulk, Body>()};
}

}  // namespace jra
