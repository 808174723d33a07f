// Our all-reduce kernels alone, beside vLLM's and FlashInfer's, with a copy as the floor.
// All ranks share one NVIDIA GPU, a stream each. Run it under `timeout`: the others never give up.
//
// Usage: kernels [--all | --json FOLDER] [BYTES...]
// --all also prints each candidate, and tries other grids. --json saves the samples for report.py.
#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <map>
#include <sstream>

#include "peers.h"
#include "platform/vendor.h"
#include "ranks.h"

namespace {

using jra::testing::Ranks;
using jra::testing::SymmetricBuffer;

constexpr int kCallsPerGraph = 100;
constexpr int kSamples = 5;
using Samples = std::vector<double>;
const char* const kFamilies[] = {"copy",         "ours", "vLLM", "FlashInfer", "ours, symmetric",
                                 "vLLM, no copy"};

uint16_t Bf16(float small_integer) { return std::bit_cast<uint32_t>(small_integer) >> 16; }
int InputAt(int rank, size_t index) { return 1 + (index * (rank + 3) + index / 97) % 13; }

template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>,
                              decltype([](Handle handle) { kDestroy(handle); })>;

class Bench {
 public:
  explicit Bench(bool all) : all_(all) {
    for (uint32_t rank = 0; rank < jra::kMaxRanks; ++rank) {
      inputs_.push_back(jra::platform::AllocateShareable(0, kMostBytes).memory);
      outputs_.push_back(jra::platform::AllocateShareable(0, kMostBytes).memory);
      std::vector<uint16_t> values(kMostBytes / 2);
      for (size_t i = 0; i < values.size(); ++i) values[i] = Bf16(InputAt(rank, i));
      ranks_.Copy(rank, inputs_[rank].get(), values.data(), kMostBytes);
    }
  }

  void PrintRow(int ranks, size_t bytes) {
    Problem problem = {ranks, bytes};
    std::vector<uint16_t> expected(bytes / 2);
    for (int rank = 0; rank < ranks; ++rank) {
      problem.inputs.push_back(inputs_[rank].get());
      problem.outputs.push_back(outputs_[rank].get());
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
        const Samples measured = Microseconds(problem, candidate);
        const std::pair result(measured[kSamples / 2], candidate.shape);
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
    std::printf("| %d | %zu KiB |", ranks, bytes >> 10);
    for (const char* family : kFamilies) std::printf(" %.2f |", best[family].first);
    const double rival = std::min(best["vLLM"].first, best["FlashInfer"].first);
    for (const auto& [ours, theirs] :
         {std::pair(best["ours"], rival),
          std::pair(best["ours, symmetric"], best["vLLM, no copy"].first)}) {
      std::printf(" %.2fx, %s |", theirs / ours.first, ours.second.c_str());
    }
    std::printf("\n");
    std::fflush(stdout);
    const auto& better = samples[best["vLLM"].first == rival ? "vLLM" : "FlashInfer"];
    AddRow("kernels", problem,
           {{"vLLM", samples["vLLM"]},
            {"FlashInfer", samples["FlashInfer"]},
            {"better rival", better},
            {"ours", samples["ours"]}});
    AddRow("symmetric_kernels", problem,
           {{"vLLM, no copy", samples["vLLM, no copy"]}, {"ours", samples["ours, symmetric"]}});
  }

  void Save(const std::string& folder) const {
    for (const auto& [file, rows] : rows_) {
      std::ofstream json(folder + "/" + file.first + "." + std::to_string(file.second) + ".json");
      json << R"({"hardware": ")" << file.second << " ranks sharing "
           << jra::platform::Describe(0).name << R"(, no JAX", "results": [)" << rows << "]}\n";
      if (!json.flush()) throw std::runtime_error("cannot write to " + folder);
    }
  }

 private:
  void AddRow(const char* table, const Problem& problem,
              const std::vector<std::pair<const char*, Samples>>& columns) {
    std::string& rows = rows_[{table, problem.ranks}];
    std::ostringstream row;
    row << (rows.empty() ? "" : ", ") << R"({"nbytes": )" << problem.bytes << R"(, "samples_us": )";
    for (const auto& [name, samples] : columns) {
      row << (name == columns[0].first ? "{\"" : ", \"") << name << "\": ";
      for (int i = 0; i < kSamples; ++i) row << (i ? ", " : "[") << samples.at(i);
      row << "]";
    }
    rows += row.str() + "}}";
  }

  cudaStream_t Stream(int rank) const { return static_cast<cudaStream_t>(ranks_.stream(rank)); }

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
          jra::LaunchCollective(ranks_.device(rank), stream,
                                ranks_.GroupOf(rank, Ranks::First(problem.ranks), 1), call,
                                {{inputs_[rank].get(), problem.bytes}},
                                {{outputs_[rank].get(), problem.bytes}});
        };
        candidates.push_back({words ? "ours, other grids" : "ours", Shape(kernel, words), launch});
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
                                 .output = {{outputs_[rank].get(), problem.bytes}},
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

  // The median time of a call, in replays that follow one which brings the ranks into step.
  // In rising order.
  Samples Microseconds(const Problem& problem, const Candidate& candidate) {
    candidate.reset();
    std::vector<Owned<cudaGraphExec_t, cudaGraphExecDestroy>> graphs;
    for (int rank = 0; rank < problem.ranks; ++rank) {
      JRA_GPU_CALL(Memset, problem.outputs[rank], 0xff, problem.bytes);
      JRA_GPU_CALL(StreamBeginCapture, Stream(rank), cudaStreamCaptureModeGlobal);
      for (int call = 0; call < kCallsPerGraph; ++call) candidate.launch(rank, Stream(rank));
      cudaGraph_t captured;
      JRA_GPU_CALL(StreamEndCapture, Stream(rank), &captured);
      const Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
      cudaGraphExec_t executable;
      JRA_GPU_CALL(GraphInstantiate, &executable, captured, 0);
      graphs.emplace_back(executable);
      JRA_GPU_CALL(GraphUpload, executable, Stream(rank));
    }
    JRA_GPU_CALL(DeviceSynchronize);

    std::vector<Owned<cudaEvent_t, cudaEventDestroy>> events;
    for (int replay = 0; replay <= kSamples; ++replay) {
      for (int rank = 0; rank < problem.ranks; ++rank) {
        JRA_GPU_CALL(GraphLaunch, graphs[rank].get(), Stream(rank));
      }
      cudaEvent_t event;
      JRA_GPU_CALL(EventCreate, &event);
      events.emplace_back(event);
      JRA_GPU_CALL(EventRecord, event, Stream(0));
    }
    JRA_GPU_CALL(DeviceSynchronize);
    std::vector<float> milliseconds(kSamples);
    for (int sample = 0; sample < kSamples; ++sample) {
      JRA_GPU_CALL(EventElapsedTime, &milliseconds[sample], events[sample].get(),
                   events[sample + 1].get());
    }
    std::ranges::sort(milliseconds);
    Samples samples;
    for (const float each : milliseconds) samples.push_back(each * 1e3 / kCallsPerGraph);
    return samples;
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
  std::map<std::pair<std::string, int>, std::string> rows_;  // as JSON, by table and ranks
  Ranks ranks_{1};
  int units_ = jra::platform::Describe(0).compute_units;
  std::vector<jra::platform::Memory> inputs_;
  std::vector<jra::platform::Memory> outputs_;
};

}  // namespace

int main(int argc, char** argv) {
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);  // a hardware queue for each stream
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);       // no loading behind a kernel that waits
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
  std::printf("%s, bfloat16, microseconds per call\n\n| Ranks | Size |",
              jra::platform::Describe(0).name.c_str());
  for (const char* family : kFamilies) std::printf(" %s |", family);
  std::printf(
      " Better rival / ours | No copy / symmetric |\n|---|---|---|---|---|---|---|---|---|---|\n");
  for (const int ranks : {2, 4, 8}) {
    for (const size_t bytes : sizes) bench.PrintRow(ranks, bytes);
  }
  if (saves) bench.Save(argv[2]);
}
