// Every rank reads all of every buffer, and sums it or lays it out in rank order.

#include "kernels/symmetric/direct_read.h"
#include "protocol/readers.h"

namespace jra {

template <typename Variant, typename Reader, typename Read>
JRA_DEVICE void ReadAndClose(Channels<Variant>& channels, const Reader& reader, Read read) {
  const ReadReceipts receipts(channels.group(), reader.arguments().host_slots);
  const bool is_whole_group = reader.arguments().is_whole_group;
  read();
  if (!JRA_RARELY(!is_whole_group)) return receipts.Send(channels.group());
  platform::BlockBarrier();
  channels.template ExchangeHeaders<Fence::kNone>();
  channels.EndRound();
}

struct OneShotSum {
  using Transport = Bulk;
  static constexpr Split kInput = Split::kWhole;
  static constexpr Split kOutput = Split::kWhole;

  template <typename Variant, typename Reader>
  static JRA_DEVICE void Run(Channels<Variant>& channels, const Reader& reader) {
    const auto output = reader.Output();
    ReadAndClose(channels, reader, [&]() JRA_LAMBDA {
      reader.ReadSums(reader.begin(), reader.end() - reader.begin(),
                      [&](uint32_t index, const auto& sum)
                          JRA_LAMBDA { output.Store(0, reader.begin() + index, sum); });
    });
  }
};

struct Concatenation {
  using Transport = Bulk;
  static constexpr Split kInput = Split::kWhole;
  static constexpr Split kOutput = Split::kRuns;

  template <typename Variant, typename Reader>
  static JRA_DEVICE void Run(Channels<Variant>& channels, const Reader& reader) {
    const auto output = reader.Output();
    ReadAndClose(channels, reader, [&]() JRA_LAMBDA {
      reader.Read(reader.begin(), reader.end() - reader.begin(),
                  [&](uint32_t index, const auto& column) JRA_LAMBDA {
                    reader.ForEachRank([&](uint32_t rank) JRA_LAMBDA {
                      output.Store(rank, reader.begin() + index, column[rank]);
                    });
                  });
    });
  }
};

Code OneShotSumCode() { return MakeDirectReadCode<OneShotSum>(); }
Code ConcatenationCode() { return MakeDirectReadCode<Concatenation>(); }

}  // namespace jra
