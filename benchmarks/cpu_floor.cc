// The least that an all-reduce between two cores costs: each thread reads the other's array in
// place, and then overwrites its own, as the step after a collective does. No library takes part.
//
// Usage: c++ -std=c++20 -O3 -march=native -pthread cpu_floor.cc && ./a.out
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

namespace {

constexpr int kSteps = 100;
constexpr int kSamples = 51;

struct alignas(128) Rank {
  std::atomic<int> arrivals = 0;
  std::vector<float> state, sum;
};

void Meet(Rank& own, const Rank& other) {
  const int arrivals = ++own.arrivals;
  while (other.arrivals < arrivals) {
  }
}

double MedianMicroseconds(Rank& own, const Rank& other) {
  std::vector<double> samples;
  for (int sample = 0; sample < kSamples; ++sample) {
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < kSteps; ++step) {
      Meet(own, other);
      std::ranges::transform(own.state, other.state, own.sum.begin(), std::plus());
      Meet(own, other);
      std::ranges::transform(own.sum, own.state.begin(), [](float sum) { return sum / 2; });
    }
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    samples.push_back(time.count() / kSteps);
  }
  std::ranges::sort(samples);
  return samples[kSamples / 2];
}

}  // namespace

int main() {
  for (const size_t kibibytes : {1, 16, 128, 1024}) {
    Rank ranks[2];
    for (Rank& rank : ranks) rank.state = rank.sum = std::vector<float>(kibibytes * 256, 1);
    const std::jthread second([&] { MedianMicroseconds(ranks[1], ranks[0]); });
    std::printf("%zu KiB: %.1f us a step\n", kibibytes, MedianMicroseconds(ranks[0], ranks[1]));
  }
}
