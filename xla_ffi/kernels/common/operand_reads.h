// Makes kernels of an algorithm that reads its peers' operands and results where XLA has put them,
// which only the ranks of one process can.
//
// The opening round carries their addresses, and says that every rank's earlier kernels have ended.
// The closing round keeps XLA from reusing a buffer while a peer reads it.
#pragma once

#include "kernels/common/collective.h"

namespace jra {

// A buffer of each peer. This rank's own stands in for those that the group lacks: with a condition
// on each load, AMD's compiler waits between them, and so uses one link at a time.
template <typename Variant>
struct PeerBuffers {
  const std::byte* of[Variant::kPeers];
};

template <typename Algorithm, typename, typename Variant>
struct ReadOperands {
  using Arguments = CollectiveArguments;
  static constexpr uint32_t kInput = 0, kOutput = 1;  // the packets that carry their addresses

  static JRA_DEVICE void Run(const Arguments& arguments) {
    Channels<Variant> channels(arguments.group);
    const uint32_t begin = platform::BlockIndex() * arguments.block_words;
    const uint32_t end = Min(begin + arguments.block_words, arguments.shard_words);
    JRA_SHARED PeerBuffers<Variant> buffers[2];
    if (Open(channels, platform::Reread(arguments), buffers) &&
        Algorithm::Run(channels, arguments, buffers[kInput], buffers[kOutput], begin, end)) {
      Close(channels);
    }
    if (JRA_RARELY(!channels.Close())) {
      // A peer that reads the poison must find the fault too.
      platform::FenceWrites();
      platform::BlockBarrier();
      Fill<Bulk::Word, Algorithm::kOutput>(platform::Reread(arguments.output),
                                           channels.group().size, begin, end,
                                           platform::Reread(arguments.poison));
    }
  }

 private:
  // The addresses may be used only if this returns true: a peer in another call sends other data.
  // A thread trades one address, so that none waits for two things in a row.
  static JRA_DEVICE bool Open(Channels<Variant>& channels, const Arguments& arguments,
                              PeerBuffers<Variant> (&buffers)[2]) {
    const auto for_each_address = [&](auto visit) JRA_LAMBDA {
      JRA_NO_UNROLL
      for (uint32_t index = platform::ThreadIndex(); index < (Algorithm::kReadsResults ? 2 : 1);
           index += platform::ThreadCount()) {
        std::byte *input = arguments.input.base, *output = arguments.output.base;
        visit(index, platform::BitCast<Packets::Word>(index == kInput ? input : output));
      }
    };
    Round<Packets, Variant> round(channels);
    for_each_address([&](uint32_t index, Packets::Word own) JRA_LAMBDA {
      round.Send(AllPeers{}, index, [&](uint32_t) JRA_LAMBDA { return own; });
    });
    constexpr Fence kFence =
        platform::kPeersSeeEndedKernels ? Fence::kAcquire : Fence::kReleaseAndAcquire;
    channels.template ExchangeHeaders<kFence>();
    for_each_address([&](uint32_t index, Packets::Word own) JRA_LAMBDA {
      Packets::Word words[Variant::kPeers];
      JRA_UNROLL
      for (Packets::Word& word : words) word = own;
      if (!channels.failed()) Round<Packets, Variant>(channels).Receive(AllPeers{}, index, words);
      buffers[index] = platform::BitCast<PeerBuffers<Variant>>(words);
    });
    return channels.EndRound();
  }

  // A peer may have sent its header, given up waiting for ours, and reused its buffers while we
  // read them. It has then left its fault here first.
  static JRA_DEVICE void Close(Channels<Variant>& channels) {
    platform::BlockBarrier();
    if (platform::ThreadIndex() == 0) channels.HeedAbort();
    channels.template ExchangeHeaders<Fence::kNone>();
    channels.EndRound();
  }
};

template <typename Algorithm>
Code MakeOperandReadCode() {
  Code code = MakeCode<Algorithm, Bulk, ReadOperands>();
  code.reads_operands = true;
  return code;
}

}  // namespace jra
