// Our dispatch and combine kernels alone, beside FlashInfer's MoE all-to-all with a sort by expert.
//
// Usage: routing [FOLDER]    It saves the samples there, for report.py.
#include <cstdio>
#include <random>

#include "native.h"
#include "runtime/launch_routing.h"

namespace {

using jra::testing::Ranks;

constexpr int kCallsPerGraph = 20;
constexpr uint32_t kChoices = RoundTrip::kChoices, kRowBytes = RoundTrip::kHidden * 2;

class Case {
 public:
  Case(Ranks& all, int ranks, uint32_t tokens) : all_(all), ranks_(ranks), trip_{int(tokens)} {
    const uint32_t choices = tokens * kChoices, capacity = ranks * choices;
    for (int rank = 0; rank < ranks; ++rank) {
      const jra::Routing routing = {tokens, kChoices, capacity,
                                    buffers_.Allocate(capacity * sizeof(int))};
      const auto& dispatch = dispatches_.emplace_back(jra::DispatchCall{
          .routing = routing,
          .expert_ids = buffers_.Put(Choices(rank)),
          .input = buffers_.Put(Tokens(rank)),
          .output = buffers_.Allocate(capacity * kRowBytes),
          .group_sizes = buffers_.Allocate(RoundTrip::kExperts / ranks * sizeof(int)),
          .dropped = buffers_.Allocate(sizeof(int))});
      const auto& combine = combines_.emplace_back(
          jra::CombineCall{.routing = routing,
                           .input_element = jra::Element::kBfloat16,
                           .output_element = jra::Element::kBfloat16,
                           .weights = buffers_.Put(std::vector(choices, 1.f / kChoices)),
                           .input = dispatch.output,
                           .output = buffers_.Allocate(tokens * kRowBytes)});
      trip_.ranks.push_back({.tokens = dispatch.input.data(),
                             .expert_ids = reinterpret_cast<int*>(dispatch.expert_ids.data()),
                             .weights = reinterpret_cast<float*>(combine.weights.data()),
                             .rows = dispatch.output.data(),
                             .places = reinterpret_cast<int*>(routing.places.data()),
                             .group_sizes = reinterpret_cast<int*>(dispatch.group_sizes.data()),
                             .result = combine.output.data()});
    }
  }

  void AddTo(Tables& tables) {
    const jra::Call dispatch_call = RoutingCall("moe_dispatch", ranks_);
    const jra::Call combine_call = RoutingCall("moe_combine", ranks_);
    const auto dispatch = [&](int rank, cudaStream_t stream) {
      LaunchDispatch(all_.device(rank), stream, GroupOf(rank), dispatch_call, dispatches_[rank]);
    };
    const auto both = [&](int rank, cudaStream_t stream) {
      dispatch(rank, stream);
      LaunchCombine(all_.device(rank), stream, GroupOf(rank), combine_call, combines_[rank]);
    };
    std::vector<Samples> rivals;
    for (const Candidate& each : FlashInferCandidates(trip_, units_)) rivals.push_back(Timed(each));
    const Samples theirs = std::ranges::min(rivals, {}, Median), ours = Timed({"ours", "", both});
    const Samples half = Measure(all_, ranks_, kCallsPerGraph, {.launch = dispatch});
    std::printf("%d ranks, %d tokens: FlashInfer %.1f us, ours %.1f, of which dispatch %.1f\n",
                ranks_, trip_.tokens, Median(theirs), Median(ours), Median(half));
    std::fflush(stdout);
    tables.Add("routing_kernels", ranks_, "tokens", trip_.tokens,
               {{"FlashInfer and a sort", theirs}, {"our dispatch alone", half}, {"ours", ours}});
  }

 private:
  jra::Group GroupOf(int rank) { return all_.GroupOf(rank, Ranks::First(ranks_), 1); }

  // Small integers, whose sums are exact in any order.
  std::vector<uint16_t> Tokens(int rank) const {
    std::vector<uint16_t> values(trip_.tokens * RoundTrip::kHidden);
    for (size_t i = 0; i < values.size(); ++i) values[i] = Bf16((i + i / 97 + rank) % 13);
    return values;
  }

  std::vector<int> Choices(int rank) const {
    std::vector<int> experts(RoundTrip::kExperts), choices;
    std::iota(experts.begin(), experts.end(), 0);
    std::mt19937 random(rank);
    for (int token = 0; token < trip_.tokens; ++token) {
      std::ranges::shuffle(experts, random);
      choices.insert(choices.end(), experts.begin(), experts.begin() + kChoices);
    }
    return choices;
  }

  // The weights of a token add up to 1, so it comes back as it was.
  Samples Timed(const Candidate& candidate) {
    for (const jra::CombineCall& call : combines_) {
      for (const jra::Bytes stale : {call.input, call.output}) {
        JRA_GPU_CALL(Memset, stale.data(), 0xff, stale.size());
      }
    }
    const Samples samples = Measure(all_, ranks_, kCallsPerGraph, candidate);
    std::vector<uint16_t> actual(trip_.tokens * RoundTrip::kHidden);
    for (int rank = 0; rank < ranks_; ++rank) {
      all_.Copy(rank, actual.data(), trip_.ranks[rank].result, trip_.tokens * kRowBytes);
      if (actual != Tokens(rank)) throw std::runtime_error(candidate.family + " gave wrong tokens");
    }
    return samples;
  }

  Ranks& all_;
  int ranks_;
  int units_ = jra::platform::Describe(0).compute_units;
  RoundTrip trip_;
  Buffers buffers_{all_};
  std::vector<jra::DispatchCall> dispatches_;
  std::vector<jra::CombineCall> combines_;
};

}  // namespace

int main(int, char** argv) {
  RunCases(argv[1], {1, 16, 128}, [](Tables& tables, Ranks& all, int ranks, int tokens) {
    Case(all, ranks, tokens).AddTo(tables);
  });
}
