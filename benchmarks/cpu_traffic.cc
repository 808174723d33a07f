// What moving data between two cores costs, with no library: in each step two threads add the
// other's array to their own, in place, and then overwrite their own. Then the same without the
// other's.
//
// Usage: c++ -std=c++20 -O3 -march=native -pthread cpu_traffic.cc && ./a.out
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

double MedianMicroseconds(Rank& own, const Rank& other, bool shares) {
  const size_t count = own.state.size();
  float *state = own.state.data(), *sum = own.sum.data();
  const float* added = (shares ? other : own).state.data();
  std::vector<double> samples;
  for (int sample = 0; sample < kSamples; ++sample) {
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < kSteps; ++step) {
      Meet(own, other);
      for (size_t i = 0; i < count; ++i) sum[i] = state[i] + added[i];
      Meet(own, other);
      for (size_t i = 0; i < count; ++i) state[i] = sum[i] / 2;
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
    for (const bool shares : {true, false}) {
      const std::jthread second([&] { MedianMicroseconds(ranks[1], ranks[0], shares); });
      std::printf("%zu KiB, %s: %.1f us a step\n", kibibytes, shares ? "shared" : "apart",
                  MedianMicroseconds(ranks[0], ranks[1], shares));
    }
  }
}
