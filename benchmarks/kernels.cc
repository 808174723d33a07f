// Our all-reduce kernels alone, beside vLLM's and FlashInfer's, with a copy as the floor.
// Run it under `timeout`: the others never give up.
//
// Usage: kernels [--all | --json FOLDER] [BYTES...]
// --all also prints each candidate, and tries other grids. --json saves the samples for report.py.
#include <cstdio>

#include "native.h"

namespace {

using jra::testing::Ranks;
using jra::testing::SymmetricBuffer;

constexpr int kCallsPerGraph = 100;
constexpr size_t kFewestDirectBytes = 1 << 20;  // in the table: packets win far below
const char* const kFamilies[] = {
    "copy", "ours", "ours, direct", "vLLM", "FlashInfer", "ours, symmetric", "vLLM, no copy"};

int InputAt(int rank, size_t index) { return 1 + (index * (rank + 3) + index / 97) % 13; }

class Bench {
 public:
  explicit Bench(bool all) : all_(all) {
    for (uint32_t rank = 0; rank < jra::kMaxRanks; ++rank) {
      std::vector<uint16_t> values(kMostBytes / 2);
      for (size_t i = 0; i < values.size(); ++i) values[i] = Bf16(InputAt(rank, i));
      inputs_.push_back(buffers_.Put(values).data());
      outputs_.push_back(buffers_.Allocate(kMostBytes).data());
    }
  }

  void PrintRow(int ranks, size_t bytes) {
    Problem problem = {ranks, bytes};
    std::vector<uint16_t> expected(bytes / 2);
    for (int rank = 0; rank < ranks; ++rank) {
      problem.inputs.push_back(inputs_[rank]);
      problem.outputs.push_back(outputs_[rank]);
      for (size_t i = 0; i < expected.size(); ++i) expected[i] += InputAt(rank, i);
    }
    std::ranges::transform(expected, expected.begin(), Bf16);

    const SymmetricBuffer buffer(ranks_, ranks, bytes, 0);
    for (int rank = 0; rank < ranks; ++rank) {
      ranks_.Copy(rank, buffer.Data(ranks_.device(rank)), problem.inputs[rank], bytes);
    }

    std::map<std::string, std::pair<double, std::string>> best;
    std::map<std::string, Samples> samples;  // of the best
    for (const auto& candidates :
         {Ours(problem), Symmetric(problem, buffer), VllmCandidates(problem, units_),
          FlashInferCandidates(problem, units_)}) {
      for (const Candidate& candidate : candidates) {
        for (void* output : problem.outputs) JRA_GPU_CALL(Memset, output, 0xff, bytes);
        const Samples measured = Measure(ranks_, ranks, kCallsPerGraph, candidate);
        const std::pair result(Median(measured), candidate.shape);
        if (candidate.family != "copy") Verify(problem, candidate, expected);
        auto [entry, is_first] = best.emplace(candidate.family, result);
        entry->second = std::min(entry->second, result);
        if (entry->second == result) samples[candidate.family] = measured;
        if (all_) {
          std::fprintf(stderr, "%d,%zu,\"%s\",%s,%.2f\n", ranks, bytes, candidate.family.c_str(),
                       candidate.shape.c_str(), result.first);
        }
      }
    }
    std::printf("%d ranks, %zu KiB:\n", ranks, bytes >> 10);
    for (const char* family : kFamilies) {
      std::printf("  %-16s %7.2f us  %s\n", family, best[family].first,
                  best[family].second.c_str());
    }
    std::fflush(stdout);
    const Samples better = std::ranges::min(samples["vLLM"], samples["FlashInfer"], {}, Median);
    tables_.Add("kernels", ranks, "nbytes", bytes,
                {{"vLLM", samples["vLLM"]},
                 {"FlashInfer", samples["FlashInfer"]},
                 {"better rival", better},
                 {"ours", samples["ours"]}});
    tables_.Add(
        "symmetric_kernels", ranks, "nbytes", bytes,
        {{"vLLM, no copy", samples["vLLM, no copy"]}, {"ours", samples["ours, symmetric"]}});
    if (bytes < kFewestDirectBytes) return;
    tables_.Add("direct_kernels", ranks, "nbytes", bytes,
                {{"better rival", better},
                 {"vLLM, no copy", samples["vLLM, no copy"]},
                 {"ours", samples["ours, direct"]}});
  }

  const Tables& tables() const { return tables_; }

 private:
  static constexpr jra::Reduction kSum = {jra::Combiner::kSumBfloat16};

  uint32_t Blocks(const Problem& problem) const { return units_ / problem.ranks; }

  // 0 words keep the usual grid.
  static jra::Code WithBlocksOf(uint32_t words, jra::Code code) {
    if (words) code.min_block_words = words;
    return code;
  }

  static std::string Shape(const jra::Kernel& kernel, uint32_t words) {
    std::string shape(kernel.algorithm);
    return words ? shape.append(" ").append(std::to_string(words)) : shape;
  }

  std::vector<Candidate> Ours(const Problem& problem) {
    std::vector<Candidate> candidates = {{"copy", "", [=](int rank, cudaStream_t stream) {
                                            JRA_GPU_CALL(MemcpyAsync, problem.outputs[rank],
                                                         problem.inputs[rank], problem.bytes,
                                                         cudaMemcpyDeviceToDevice, stream);
                                          }}};
    for (const jra::Kernel& kernel : jra::Catalogue()) {
      if (kernel.operation != "psum") continue;
      if (kernel.algorithm.ends_with("packets") && problem.bytes > 1 << 20) continue;
      for (const uint32_t words : {0, 32, 64, 128, 256, 480}) {
        if (words && !all_) continue;
        const jra::Call call = {WithBlocksOf(words, kernel.code), Blocks(problem), kSum};
        const auto launch = [=, this](int rank, cudaStream_t stream) {
          jra::LaunchCollective(
              ranks_.device(rank), stream, ranks_.GroupOf(rank, Ranks::First(problem.ranks), 1),
              call, {{inputs_[rank], problem.bytes}}, {{outputs_[rank], problem.bytes}});
        };
        const char* const family = kernel.code.reads_operands ? "ours, direct" : "ours";
        candidates.push_back({words ? "ours, other grids" : family, Shape(kernel, words), launch});
      }
    }
    return candidates;
  }

  std::vector<Candidate> Symmetric(const Problem& problem, const SymmetricBuffer& buffer) {
    std::vector<Candidate> candidates;
    for (const jra::Kernel& kernel : jra::Catalogue()) {
      if (kernel.operation != "symmetric_psum") continue;
      for (const uint32_t words : {0, 64, 128, 480}) {
        if (words && !all_) continue;
        const auto launch = [=, &buffer, this](int rank, cudaStream_t stream) {
          const jra::Group group = ranks_.GroupOf(rank, Ranks::First(problem.ranks), 1);
          jra::LaunchDirectRead(ranks_.device(rank), stream, group,
                                {.code = WithBlocksOf(words, kernel.code),
                                 .buffer = buffer.For(group),
                                 .bytes = static_cast<uint32_t>(problem.bytes),
                                 .output = {{outputs_[rank], problem.bytes}},
                                 .max_blocks = Blocks(problem),
                                 .is_whole_group = true,
                                 .reduction = kSum});
        };
        candidates.push_back({words ? "ours, symmetric, other grids" : "ours, symmetric",
                              Shape(kernel, words), launch});
      }
    }
    return candidates;
  }

  void Verify(const Problem& problem, const Candidate& candidate,
              const std::vector<uint16_t>& expected) {
    std::vector<uint16_t> actual(expected.size());
    for (int rank = 0; rank < problem.ranks; ++rank) {
      ranks_.Copy(rank, actual.data(), problem.outputs[rank], problem.bytes);
      if (actual != expected)
        throw std::runtime_error(candidate.family + " " + candidate.shape + " gave a wrong sum");
    }
  }

  bool all_;
  Tables tables_;
  Ranks ranks_{1};
  int units_ = jra::platform::Describe(0).compute_units;
  Buffers buffers_{ranks_};
  std::vector<std::byte*> inputs_;
  std::vector<std::byte*> outputs_;
};

}  // namespace

int main(int argc, char** argv) {
  ShareTheGpu();
  const bool all = argc > 1 && std::string(argv[1]) == "--all";
  const bool saves = argc > 2 && std::string(argv[1]) == "--json";
  std::vector<size_t> sizes;
  for (int i = saves ? 3 : 1 + all; i < argc; ++i)
    sizes.push_back(std::strtoull(argv[i], nullptr, 10));
  if (sizes.empty()) sizes = {1 << 10, 8 << 10, 16 << 10, 128 << 10, 1 << 20, 8 << 20};
  if (std::ranges::any_of(
          sizes, [](size_t size) { return size < 1024 || size > kMostBytes || size % 1024; })) {
    std::fprintf(stderr,
                 "Usage: kernels [--all | --json FOLDER] [BYTES...], in whole KiB up to 8 MiB\n");
    return 2;
  }

  Bench bench(all);
  for (const int ranks : {2, 4, 8}) {
    for (const size_t bytes : sizes) bench.PrintRow(ranks, bytes);
  }
  if (saves) bench.tables().Save(argv[2]);
}
