// What the benchmark knows of an all-reduce, ours or another's.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>
#include <vector>

// bfloat16 buffers of each rank, all on one GPU.
struct Problem {
  int ranks;
  size_t bytes;
  std::vector<void*> inputs;
  std::vector<void*> outputs;
};

struct Candidate {
  std::string family;  // a column of the table, which shows its best candidate
  std::string shape;
  std::function<void(int rank, cudaStream_t)> launch;
  std::function<void()> reset = [] {};
};

inline constexpr size_t kMostBytes = 8 << 20;

// Every launch shape whose blocks all fit on the GPU together.
std::vector<Candidate> VllmCandidates(const Problem& problem, int compute_units);
std::vector<Candidate> FlashInferCandidates(const Problem& problem, int compute_units);

// Tokens go to their experts, which compute nothing, and come back with weights.
struct RoundTrip {
  static constexpr int kHidden = 7168, kExperts = 256, kChoices = 8;

  struct Buffers {
    void* tokens;  // bfloat16, as are `rows` and `result`
    int* expert_ids;
    float* weights;
    void* rows;   // in the order of this rank's experts
    int* places;  // in `rows`, of every rank's choices
    int* group_sizes;
    void* result;
  };

  int tokens;  // on each rank
  std::vector<Buffers> ranks;
};

std::vector<Candidate> FlashInferCandidates(const RoundTrip& trip, int compute_units);
