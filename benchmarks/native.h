// What the benchmarks without JAX share. All ranks are on one NVIDIA GPU, with a stream each.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <fstream>
#include <map>
#include <span>
#include <sstream>

#include "peers.h"
#include "platform/vendor.h"
#include "ranks.h"

// Microseconds for a call, in rising order.
using Samples = std::vector<double>;

inline double Median(const Samples& samples) { return samples.at(samples.size() / 2); }

inline uint16_t Bf16(float exact) { return std::bit_cast<uint32_t>(exact) >> 16; }

// Call it before anything else.
inline void ShareTheGpu() {
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);  // a hardware queue for each stream
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);       // no loading behind a kernel that waits
}

template <typename Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>,
                              decltype([](Handle handle) { kDestroy(handle); })>;

// Memory on the GPU, which lasts as long as this does.
class Buffers {
 public:
  explicit Buffers(jra::testing::Ranks& all) : all_(all) {}

  std::span<std::byte> Allocate(size_t bytes) {
    memory_.push_back(jra::platform::AllocateShareable(0, bytes).memory);
    return {memory_.back().get(), bytes};
  }

  template <typename T>
  std::span<std::byte> Put(const std::vector<T>& values) {
    const std::span<std::byte> bytes = Allocate(values.size() * sizeof(T));
    all_.Copy(0, bytes.data(), values.data(), bytes.size());
    return bytes;
  }

 private:
  jra::testing::Ranks& all_;
  std::vector<jra::platform::Memory> memory_;
};

// Replays a graph of `calls` launches on each rank. The first replay brings the ranks into step.
inline Samples Measure(const jra::testing::Ranks& all, int ranks, int calls,
                       const Candidate& candidate) {
  constexpr int kSamples = 5;
  const auto stream = [&](int rank) { return static_cast<cudaStream_t>(all.stream(rank)); };
  candidate.reset();
  std::vector<Owned<cudaGraphExec_t, cudaGraphExecDestroy>> graphs;
  for (int rank = 0; rank < ranks; ++rank) {
    JRA_GPU_CALL(StreamBeginCapture, stream(rank), cudaStreamCaptureModeGlobal);
    for (int call = 0; call < calls; ++call) candidate.launch(rank, stream(rank));
    cudaGraph_t captured;
    JRA_GPU_CALL(StreamEndCapture, stream(rank), &captured);
    const Owned<cudaGraph_t, cudaGraphDestroy> graph(captured);
    cudaGraphExec_t executable;
    JRA_GPU_CALL(GraphInstantiate, &executable, captured, 0);
    graphs.emplace_back(executable);
    JRA_GPU_CALL(GraphUpload, executable, stream(rank));
  }
  JRA_GPU_CALL(DeviceSynchronize);

  std::vector<Owned<cudaEvent_t, cudaEventDestroy>> events;
  for (int replay = 0; replay <= kSamples; ++replay) {
    for (int rank = 0; rank < ranks; ++rank) {
      JRA_GPU_CALL(GraphLaunch, graphs[rank].get(), stream(rank));
    }
    cudaEvent_t event;
    JRA_GPU_CALL(EventCreate, &event);
    events.emplace_back(event);
    JRA_GPU_CALL(EventRecord, event, stream(0));
  }
  JRA_GPU_CALL(DeviceSynchronize);
  Samples samples;
  for (int sample = 0; sample < kSamples; ++sample) {
    float milliseconds;
    JRA_GPU_CALL(EventElapsedTime, &milliseconds, events[sample].get(), events[sample + 1].get());
    samples.push_back(milliseconds * 1e3 / calls);
  }
  std::ranges::sort(samples);
  return samples;
}

// Rows for report.py, in a file for each table and number of ranks.
class Tables {
 public:
  void Add(const char* table, int ranks, const char* key, size_t value,
           const std::vector<std::pair<const char*, Samples>>& columns) {
    std::string& rows = rows_[{table, ranks}];
    std::ostringstream row;
    row << (rows.empty() ? "{\"" : ", {\"") << key << "\": " << value << R"(, "samples_us": )";
    for (const auto& [name, samples] : columns) {
      row << (name == columns[0].first ? "{\"" : ", \"") << name << "\": ";
      for (size_t i = 0; i < samples.size(); ++i) row << (i ? ", " : "[") << samples[i];
      row << "]";
    }
    rows += row.str() + "}}";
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
  std::map<std::pair<std::string, int>, std::string> rows_;
};

// A call of a kernel that routes rows, with a rank's share of the GPU.
inline jra::Call RoutingCall(const char* operation, int ranks) {
  return {jra::FindKernel(operation, "bulk").code,
          uint32_t(jra::platform::Describe(0).compute_units / ranks)};
}

// A whole program: each size on 2, 4 and 8 ranks. It saves the samples if there is a `folder`.
inline void RunCases(const char* folder, const std::vector<int>& sizes,
                     void (*add_case)(Tables&, jra::testing::Ranks&, int ranks, int size)) {
  ShareTheGpu();
  jra::testing::Ranks all(1);
  Tables tables;
  for (const int ranks : {2, 4, 8}) {
    for (const int size : sizes) add_case(tables, all, ranks, size);
  }
  if (folder) tables.Save(folder);
}
