// Launches the kernels of vLLM and FlashInfer, from the headers in the flashinfer-python package.
#include <cuda_bf16.h>

#include <flashinfer/comm/trtllm_allreduce_fusion.cuh>
#include <flashinfer/comm/vllm_custom_all_reduce.cuh>
#include <numeric>
#include <set>

#include "peers.h"

namespace {

namespace fusion = flashinfer::trtllm_allreduce_fusion;
using Bf16 = __nv_bfloat16;
constexpr int kMostRanks = 8;

// A benchmark keeps its memory until it exits.
template <typename T = char>
T* Allocate(size_t bytes) {
  void* memory = nullptr;
  CHECK_CUDA_SUCCESS(cudaMalloc(&memory, bytes));
  CHECK_CUDA_SUCCESS(cudaMemset(memory, 0, bytes));
  return static_cast<T*>(memory);
}

std::vector<char*> ForEachRank(size_t bytes) {
  std::vector<char*> buffers;
  for (int rank = 0; rank < kMostRanks; ++rank) buffers.push_back(Allocate(bytes));
  return buffers;
}

template <typename T>
void Upload(void* to, const T* from, size_t count = 1) {
  CHECK_CUDA_SUCCESS(cudaMemcpy(to, from, count * sizeof(T), cudaMemcpyHostToDevice));
}

struct Shape {
  int blocks;
  int threads;
  auto operator<=>(const Shape&) const = default;
  std::string Name() const { return std::to_string(blocks) + "x" + std::to_string(threads); }
};

// `vectors` of 16 bytes are shared among the threads.
std::set<Shape> Shapes(int vectors, int ranks, int compute_units, int most_blocks) {
  std::set<Shape> shapes;
  for (const int threads : {64, 128, 256, 512}) {
    const int resident = compute_units / ranks * (512 / threads);
    const int blocks = std::min({resident, most_blocks, (vectors + threads - 1) / threads});
    if (blocks * threads * 16 < vectors && threads < 256) continue;
    shapes.insert({blocks, threads});
    shapes.insert({(blocks + 1) / 2, threads});
  }
  return shapes;
}

template <typename Body>
void WithRanks(int ranks, Body body) {
  if (ranks == 2) body(std::integral_constant<int, 2>());
  if (ranks == 4) body(std::integral_constant<int, 4>());
  if (ranks == 8) body(std::integral_constant<int, 8>());
}

}  // namespace

std::vector<Candidate> VllmCandidates(const Problem& problem, int compute_units) {
  static const auto signals = ForEachRank(sizeof(vllm::Signal) + kMostBytes);
  static const auto staging = ForEachRank(kMostBytes);
  static auto* const tables = Allocate<vllm::RankData>(2 * sizeof(vllm::RankData));
  vllm::RankSignals all_signals = {};
  vllm::RankData registered[2] = {};
  for (int rank = 0; rank < problem.ranks; ++rank) {
    all_signals.signals[rank] = reinterpret_cast<vllm::Signal*>(signals[rank]);
    registered[false].ptrs[rank] = problem.inputs[rank];
    registered[true].ptrs[rank] = staging[rank];
  }
  Upload(tables, registered, 2);
  const auto reset = [] {
    for (char* signal : signals) CHECK_CUDA_SUCCESS(cudaMemset(signal, 0, sizeof(vllm::Signal)));
  };

  std::vector<Candidate> candidates;
  const int vectors = problem.bytes / 16;
  for (const bool staged : {true, false}) {
    for (const int stages : {1, 2}) {
      for (const Shape shape : Shapes(vectors, problem.ranks, compute_units, vllm::kMaxBlocks)) {
        const auto launch = [=](int rank, cudaStream_t stream) {
          if (staged) {
            CHECK_CUDA_SUCCESS(cudaMemcpyAsync(staging[rank], problem.inputs[rank], problem.bytes,
                                               cudaMemcpyDeviceToDevice, stream));
          }
          WithRanks(problem.ranks, [&](auto ranks) {
            constexpr int kRanks = decltype(ranks)::value;
            const auto kernel = stages == 1 ? vllm::cross_device_reduce_1stage<Bf16, kRanks>
                                            : vllm::cross_device_reduce_2stage<Bf16, kRanks>;
            kernel<<<shape.blocks, shape.threads, 0, stream>>>(
                tables + staged, all_signals, all_signals.signals[rank],
                static_cast<Bf16*>(problem.outputs[rank]), rank, vectors);
          });
        };
        candidates.push_back({staged ? "vLLM" : "vLLM, no copy",
                              std::to_string(stages) + "-stage " + shape.Name(), launch, reset});
      }
    }
  }
  return candidates;
}

std::vector<Candidate> FlashInferCandidates(const Problem& problem, int compute_units) {
  constexpr size_t kMostOneShotBytes = 1 << 20;
  constexpr size_t kSlotBytes = kMostRanks * kMostOneShotBytes;
  constexpr size_t kFlagBytes = fusion::details::kBarrierFlagCount * kMostRanks * sizeof(int);
  static const auto buffers = ForEachRank(2 * kMostBytes);
  static const auto flags = ForEachRank(kFlagBytes);
  static const auto slots = ForEachRank(3 * kSlotBytes);
  static const auto counters = ForEachRank(64);
  static const auto workspaces = ForEachRank((3 * kMostRanks + 1) * sizeof(void*));
  // Negative zero marks an empty slot.
  static const std::vector<uint32_t> empty(3 * kSlotBytes / 4, 0x80000000);
  for (int rank = 0; rank < problem.ranks; ++rank) {
    std::vector<void*> table;
    for (const auto* kind : {&buffers, &flags, &slots}) {
      table.insert(table.end(), kind->begin(), kind->begin() + problem.ranks);
    }
    table.push_back(counters[rank]);
    Upload(workspaces[rank], table.data(), table.size());
    const int initial[5] = {0, 0, 0, kSlotBytes, 0};
    Upload(counters[rank], initial, 5);
    Upload(slots[rank], empty.data(), empty.size());
    CHECK_CUDA_SUCCESS(cudaMemset(flags[rank], 0, kFlagBytes));
  }

  std::vector<Candidate> candidates;
  for (const bool one_shot : {true, false}) {
    const int vectors = problem.bytes / 16 / (one_shot ? 1 : problem.ranks);
    if (one_shot && problem.bytes > kMostOneShotBytes) continue;
    for (const Shape shape : Shapes(vectors, problem.ranks, compute_units, 256)) {
      if (vectors % shape.threads != 0) continue;
      const auto launch = [=](int rank, cudaStream_t stream) {
        fusion::AllReduceFusionParams<Bf16> params = {};
        params.nranks = problem.ranks;
        params.rank = rank;
        params.size = problem.bytes / sizeof(Bf16);
        params.hidden_dim = shape.threads * 8;  // A block takes one "token" at a time.
        params.workspace = reinterpret_cast<void**>(workspaces[rank]);
        params.allreduce_in = problem.inputs[rank];
        params.allreduce_out = problem.outputs[rank];
        WithRanks(problem.ranks, [&](auto ranks) {
          constexpr int kRanks = decltype(ranks)::value;
          constexpr auto kPattern = fusion::AllReduceFusionPattern::kAllReduce;
          if (one_shot) {
            fusion::allreduce_fusion_kernel_oneshot_lamport<kPattern, Bf16, kRanks, true>
                <<<shape.blocks, shape.threads, 0, stream>>>(params);
            return;
          }
          std::array<int, kRanks> firsts, counts;
          counts.fill(vectors / shape.threads);
          std::exclusive_scan(counts.begin(), counts.end(), firsts.begin(), 0);
          fusion::allreduce_fusion_kernel_twoshot_sync<kPattern, Bf16, kRanks, true>
              <<<shape.blocks, shape.threads, 0, stream>>>(params, firsts, counts);
        });
      };
      candidates.push_back(
          {"FlashInfer", (one_shot ? "one-shot " : "two-shot ") + shape.Name(), launch});
    }
  }
  return candidates;
}
