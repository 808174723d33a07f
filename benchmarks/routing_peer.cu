// Launches FlashInfer's MoE all-to-all. That moves a token once to each rank that wants it, and
// leaves to its caller what the three kernels here do: a row for each choice, in the experts'
// order.
#include <cuda_bf16.h>

#include <memory>
#include <set>

#include "peers.h"
#include "tensorrt_llm/common/cudaUtils.h"
#include "tensorrt_llm/kernels/moe/communication/moeAlltoAllKernels.h"

namespace {

namespace moe = tensorrt_llm::kernels::moe_comm;
constexpr int kChoices = RoundTrip::kChoices, kRowBytes = RoundTrip::kHidden * 2;
constexpr int kRowWords = kRowBytes / sizeof(uint4), kMostRankExperts = RoundTrip::kExperts / 2;

// A counting sort in one block. Unlike ours, its order within an expert depends on timing.
__global__ void Sort(const int* ids, const int* counters, const uint32_t* round, int ranks,
                     int rank, int tokens, int* places, int* group_sizes) {
  __shared__ int sizes[kMostRankExperts], starts[kMostRankExperts];
  const int own = RoundTrip::kExperts / ranks, choices = tokens * kChoices;
  const int* received = counters + ((*round - 1) / 2 % 2) * ranks;
  if (threadIdx.x < own) sizes[threadIdx.x] = 0;
  __syncthreads();
  const auto for_each_choice = [&](auto visit) {
#pragma unroll 8
    for (int choice = threadIdx.x; choice < ranks * choices; choice += blockDim.x) {
      const unsigned expert = ids[choice] - rank * own;
      const bool has_come = choice % choices < received[choice / choices] * kChoices;
      visit(choice, has_come && expert < own ? expert : -1);
    }
  };
  for_each_choice([&](int, int expert) {
    if (expert >= 0) atomicAdd(&sizes[expert], 1);
  });
  __syncthreads();
  if (threadIdx.x < own) {
    int start = 0;
#pragma unroll 16
    for (int expert = 0; expert < own; ++expert) start += expert < threadIdx.x ? sizes[expert] : 0;
    starts[threadIdx.x] = start;
    group_sizes[threadIdx.x] = sizes[threadIdx.x];
  }
  __syncthreads();
  for_each_choice([&](int choice, int expert) {
    places[choice] = expert < 0 ? -1 : atomicAdd(&starts[expert], 1);
  });
}

// In these two, a thread has one word of a received token.
constexpr int kRowThreads = 128;
static_assert(kRowWords % kRowThreads == 0);

__device__ bool LoadPlaces(const int* places, int (&rows)[kChoices]) {
  int all = -1;
  for (int i = 0; i < kChoices; ++i) all &= rows[i] = places[blockIdx.y * kChoices + i];
  return all >= 0;
}

__global__ void Spread(const uint4* __restrict__ tokens, const int* __restrict__ places,
                       uint4* __restrict__ output) {
  const int word = blockIdx.x * kRowThreads + threadIdx.x;
  int rows[kChoices];
  if (!LoadPlaces(places, rows)) return;
  const uint4 value = tokens[blockIdx.y * kRowWords + word];
  for (const int row : rows) {
    if (row >= 0) output[row * kRowWords + word] = value;
  }
}

__global__ void SumRows(const uint4* __restrict__ input, const int* __restrict__ places,
                        const float* __restrict__ weights, uint4* __restrict__ sums) {
  const int word = blockIdx.x * kRowThreads + threadIdx.x;
  int rows[kChoices];
  if (!LoadPlaces(places, rows)) return;
  uint4 values[kChoices];
  for (int i = 0; i < kChoices; ++i) {
    values[i] = rows[i] < 0 ? uint4{} : input[rows[i] * kRowWords + word];
  }
  float2 totals[4] = {};
  for (int i = 0; i < kChoices; ++i) {
    const float weight = weights[blockIdx.y * kChoices + i];
    for (int pair = 0; pair < 4; ++pair) {
      const float2 value = __bfloat1622float2(reinterpret_cast<__nv_bfloat162*>(values + i)[pair]);
      totals[pair].x += weight * value.x;
      totals[pair].y += weight * value.y;
    }
  }
  alignas(uint4) __nv_bfloat162 pairs[4];
  for (int pair = 0; pair < 4; ++pair) pairs[pair] = __float22bfloat162_rn(totals[pair]);
  sums[blockIdx.y * kRowWords + word] = *reinterpret_cast<uint4*>(pairs);
}

class Workspaces {
 public:
  explicit Workspaces(const RoundTrip& trip) : trip_(trip) {
    const int ranks = trip.ranks.size(), slots = ranks * trip.tokens;
    moe::MoeA2ADispatchParams dispatch = {.ep_size = ranks,
                                          .num_experts = RoundTrip::kExperts,
                                          .local_num_tokens = trip.tokens,
                                          .max_tokens_per_rank = trip.tokens,
                                          .top_k = kChoices,
                                          .num_payloads = 3};
    moe::MoeA2ACombineParams combine = {.ep_size = ranks,
                                        .local_num_tokens = trip.tokens,
                                        .max_tokens_per_rank = trip.tokens,
                                        .top_k = kChoices,
                                        .reduce_stride_per_token = kRowBytes,
                                        .elements_per_token = RoundTrip::kHidden,
                                        .dtype = tensorrt_llm::DataType::kBF16};
    for (int rank = 0; rank < ranks; ++rank) {
      dispatch.recv_counters[rank] = Zeros<int>(2 * ranks);
      dispatch.recv_buffers[rank][0] = Zeros<uint4>(slots * kRowWords);
      dispatch.recv_buffers[rank][1] = Zeros<int>(slots * kChoices);
      dispatch.recv_buffers[rank][2] = Zeros<float>(slots * kChoices);
      // With one set of flags for both, a block that starts late would miss its value.
      dispatch.completion_flags[rank] = Zeros<uint32_t>(ranks);
      combine.completion_flags[rank] = Zeros<uint32_t>(ranks);
      combine.combine_input_buffers[rank] = Zeros<uint8_t>(slots * kRowBytes);
    }
    for (int rank = 0; rank < ranks; ++rank) {
      const RoundTrip::Buffers& own = trip.ranks[rank];
      combine.ep_rank = dispatch.ep_rank = rank;
      dispatch.token_selected_experts = own.expert_ids;
      dispatch.payloads[0] = {own.tokens, 2, RoundTrip::kHidden};
      dispatch.payloads[1] = {own.expert_ids, sizeof(int), kChoices};
      dispatch.payloads[2] = {own.weights, sizeof(float), kChoices};
      dispatch.local_token_counter = Zeros<int>(1);
      dispatch.send_counters = Zeros<int>(ranks);
      combine.flag_val = dispatch.flag_val = Zeros<uint32_t>(1);
      combine.topk_target_ranks = dispatch.topk_target_ranks = Zeros<int>(trip.tokens * kChoices);
      combine.topk_target_indices = dispatch.topk_target_indices =
          Zeros<int>(trip.tokens * kChoices);
      combine.recv_counters = dispatch.recv_counters[rank];
      combine.output_data = own.result;
      dispatches_.push_back(dispatch);
      combines_.push_back(combine);
    }
  }

  // Every block of their combine waits for all ranks, so a first launch has only `first` tokens.
  void Launch(int rank, cudaStream_t stream, int first) const {
    auto dispatch = dispatches_[rank];
    auto combine = combines_[rank];
    combine.stream = dispatch.stream = stream;
    moe::moe_a2a_prepare_dispatch_launch(dispatch);
    moe::moe_a2a_dispatch_launch(dispatch);

    const RoundTrip::Buffers& own = trip_.ranks[rank];
    void* const* received = dispatch.recv_buffers[rank];
    auto* const rows = static_cast<uint4*>(own.rows);
    const dim3 grid(kRowWords / kRowThreads, dispatch.ep_size * trip_.tokens);
    Sort<<<1, std::clamp<int>(grid.y * kChoices, kMostRankExperts, 1024), 0, stream>>>(
        static_cast<int*>(received[1]), combine.recv_counters, combine.flag_val, dispatch.ep_size,
        rank, trip_.tokens, own.places, own.group_sizes);
    Spread<<<grid, kRowThreads, 0, stream>>>(static_cast<uint4*>(received[0]), own.places, rows);
    SumRows<<<grid, kRowThreads, 0, stream>>>(
        rows, own.places, static_cast<float*>(received[2]),
        reinterpret_cast<uint4*>(combine.combine_input_buffers[rank]));

    moe::moe_a2a_prepare_combine_launch(combine);
    combine.local_num_tokens = first;
    moe::moe_a2a_combine_launch(combine);
    if (first == trip_.tokens) return;
    combine.local_num_tokens = trip_.tokens - first;
    combine.topk_target_ranks += first * kChoices;
    combine.topk_target_indices += first * kChoices;
    combine.output_data = static_cast<char*>(own.result) + first * kRowBytes;
    moe::moe_a2a_combine_launch(combine);
  }

 private:
  template <typename T>
  T* Zeros(size_t count) {
    void* memory;
    TLLM_CUDA_CHECK(cudaMalloc(&memory, count * sizeof(T)));
    owned_.emplace_back(memory, cudaFree);
    TLLM_CUDA_CHECK(cudaMemset(memory, 0, count * sizeof(T)));
    return static_cast<T*>(memory);
  }

  RoundTrip trip_;
  std::vector<std::shared_ptr<void>> owned_;
  std::vector<moe::MoeA2ADispatchParams> dispatches_;
  std::vector<moe::MoeA2ACombineParams> combines_;
};

}  // namespace

std::vector<Candidate> FlashInferCandidates(const RoundTrip& trip, int compute_units) {
  const auto workspaces = std::make_shared<const Workspaces>(trip);
  const int resident = 2 * compute_units / trip.ranks.size();
  std::vector<Candidate> candidates;
  for (const int first : std::set{1, std::min(trip.tokens, resident)}) {
    candidates.push_back({"FlashInfer", std::to_string(first), [=](int rank, cudaStream_t stream) {
                            workspaces->Launch(rank, stream, first);
                          }});
  }
  return candidates;
}
