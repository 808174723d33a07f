// Our ragged_all_to_all kernel alone, beside plain copies of the same bytes.
//
// Usage: ragged [FOLDER]    It saves the samples there, for report.py.
#include <cstdio>

#include "native.h"
#include "runtime/launch_routing.h"

namespace {

using jra::testing::Ranks;

constexpr int kCallsPerGraph = 20;
constexpr uint32_t kRowBytes = RoundTrip::kHidden * 2;

void AddCase(Tables& tables, Ranks& all, int ranks, int rows) {
  const size_t slice_bytes = rows * kRowBytes, bytes = ranks * slice_bytes;
  const auto words_of = [&](int rank) {
    std::vector<uint32_t> words(bytes / sizeof(uint32_t));
    std::iota(words.begin(), words.end(), rank * words.size());
    return words;
  };
  std::vector<int> starts(ranks);
  for (int rank = 0; rank < ranks; ++rank) starts[rank] = rank * rows;

  Buffers buffers(all);
  std::vector<jra::RaggedCall> calls;
  std::vector<jra::Bytes> staging;
  for (int rank = 0; rank < ranks; ++rank) {
    const jra::Bytes output = buffers.Allocate(bytes),
                     sizes = buffers.Put(std::vector(ranks, rows));
    calls.push_back({.row_bytes = kRowBytes,
                     .index_bytes = sizeof(int),
                     .input = buffers.Put(words_of(rank)),
                     .output = output,
                     .input_offsets = buffers.Put(starts),
                     .send_sizes = sizes,
                     .output_offsets = buffers.Put(std::vector(ranks, starts[rank])),
                     .recv_sizes = sizes,
                     .result = output});
    staging.push_back(buffers.Allocate(bytes));
  }

  const jra::Call call = RoutingCall("ragged_all_to_all", ranks);
  const auto exchange = [&](int rank, cudaStream_t stream) {
    LaunchRagged(all.device(rank), stream, all.GroupOf(rank, Ranks::First(ranks), 1), call,
                 calls[rank]);
  };
  const Samples ours = Measure(all, ranks, kCallsPerGraph, {.launch = exchange});
  std::vector<uint32_t> actual(slice_bytes / sizeof(uint32_t));
  for (int sender = 0; sender < ranks; ++sender) {
    const std::vector<uint32_t> sent = words_of(sender);
    for (int rank = 0; rank < ranks; ++rank) {
      all.Copy(rank, actual.data(), &calls[rank].result[sender * slice_bytes], slice_bytes);
      if (!std::equal(actual.begin(), actual.end(), &sent[rank * actual.size()])) {
        throw std::runtime_error("ragged_all_to_all gave wrong rows");
      }
    }
  }

  // A rank's own slice is copied once. The others go into an arena and out of it.
  const auto copy_twice = [&](int rank, cudaStream_t stream) {
    JRA_GPU_CALL(MemcpyAsync, staging[rank].data(), calls[rank].input.data(), bytes - slice_bytes,
                 cudaMemcpyDeviceToDevice, stream);
    JRA_GPU_CALL(MemcpyAsync, calls[rank].result.data(), staging[rank].data(), bytes,
                 cudaMemcpyDeviceToDevice, stream);
  };
  const Samples copies = Measure(all, ranks, kCallsPerGraph, {.launch = copy_twice});
  std::printf("%d ranks, %d rows: two copies %.1f us, ours %.1f\n", ranks, rows, Median(copies),
              Median(ours));
  tables.Add("ragged_kernel", ranks, "rows", rows, {{"two copies", copies}, {"ours", ours}});
}

}  // namespace

int main(int, char** argv) { RunCases(argv[1], {1, 8, 64}, AddCase); }
