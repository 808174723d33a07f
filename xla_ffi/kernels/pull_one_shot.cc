// Every rank reads all of every buffer, and sums it or lays it out in rank order.

#include "kernels/pull.h"

namespace jra {

struct OneShotSum {
  using Transport = Bulk;
  static constexpr Split kInput = Split::kWhole;
  static constexpr Split kOutput = Split::kWhole;

  template <typename Fit, typename Puller>
  static JRA_DEVICE void Run(Channels<Fit>& channels, const Puller& puller) {
    const auto output = puller.Output();
    puller.Read(puller.begin(), puller.end() - puller.begin(),
                [&](uint32_t index, const auto& column) JRA_LAMBDA {
                  output.Store(0, puller.begin() + index,
                               Reduce(puller.arguments().reduction, column));
                });
    ClosingRound(channels);
  }
};

struct Concatenation {
  using Transport = Bulk;
  static constexpr Split kInput = Split::kWhole;
  static constexpr Split kOutput = Split::kRuns;

  template <typename Fit, typename Puller>
  static JRA_DEVICE void Run(Channels<Fit>& channels, const Puller& puller) {
    const auto output = puller.Output();
    puller.Read(puller.begin(), puller.end() - puller.begin(),
                [&](uint32_t index, const auto& column) JRA_LAMBDA {
                  puller.ForEachRank([&](uint32_t rank) JRA_LAMBDA {
                    output.Store(rank, puller.begin() + index, column[rank]);
                  });
                });
    ClosingRound(channels);
  }
};

PullKernel PullOneShotKernel() { return MakePullKernel<OneShotSum>("one_shot_bulk"); }
PullKernel PullAllGatherKernel() { return MakePullKernel<Concatenation>("bulk"); }

}  // namespace jra
