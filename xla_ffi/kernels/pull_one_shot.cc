// Every rank reads all of every buffer, and sums it or lays it out in rank order.

#include "kernels/pull.h"
#include "protocol/readers.h"

namespace jra {

template <typename Fit, typename Puller, typename Read>
JRA_DEVICE void ReadAndClose(Channels<Fit>& channels, const Puller& puller, Read read) {
  const ReadReceipts receipts(channels.group(), puller.arguments().host_slots);
  const bool is_whole_group = puller.arguments().is_whole_group;
  read();
  if (!JRA_RARELY(!is_whole_group)) return receipts.Send(channels.group());
  platform::BlockBarrier();
  channels.template ExchangeHeaders</*kPublishing=*/false>();
  channels.EndRound();
}

struct OneShotSum {
  using Transport = Bulk;
  static constexpr Split kInput = Split::kWhole;
  static constexpr Split kOutput = Split::kWhole;

  template <typename Fit, typename Puller>
  static JRA_DEVICE void Run(Channels<Fit>& channels, const Puller& puller) {
    const auto output = puller.Output();
    ReadAndClose(channels, puller, [&]() JRA_LAMBDA {
      puller.ReadSums(puller.begin(), puller.end() - puller.begin(),
                      [&](uint32_t index, const auto& sum)
                          JRA_LAMBDA { output.Store(0, puller.begin() + index, sum); });
    });
  }
};

struct Concatenation {
  using Transport = Bulk;
  static constexpr Split kInput = Split::kWhole;
  static constexpr Split kOutput = Split::kRuns;

  template <typename Fit, typename Puller>
  static JRA_DEVICE void Run(Channels<Fit>& channels, const Puller& puller) {
    const auto output = puller.Output();
    ReadAndClose(channels, puller, [&]() JRA_LAMBDA {
      puller.Read(puller.begin(), puller.end() - puller.begin(),
                  [&](uint32_t index, const auto& column) JRA_LAMBDA {
                    puller.ForEachRank([&](uint32_t rank) JRA_LAMBDA {
                      output.Store(rank, puller.begin() + index, column[rank]);
                    });
                  });
    });
  }
};

PullKernel PullOneShotKernel() { return MakePullKernel<OneShotSum>("one_shot_bulk"); }
PullKernel PullAllGatherKernel() { return MakePullKernel<Concatenation>("bulk"); }

}  // namespace jra
