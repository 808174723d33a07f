// The floor of an all-reduce between two cores, with no library. In each step two threads copy
// their arrays into regions that they then trade, add the other's in place, and halve the sum. Then
// the same with each thread keeping its region, so that nothing crosses between the cores.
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
constexpr size_t kRegionFloats = 16 << 10;
constexpr size_t kMostFloats = 256 << 10;

struct Rank {
  alignas(128) std::atomic<int> arrivals;
  alignas(128) float state[kMostFloats];
  alignas(128) float region[kRegionFloats];
};

Rank ranks[2];

void Meet(Rank& own, const Rank& other) {
  const int arrivals = own.arrivals.load(std::memory_order_relaxed) + 1;
  own.arrivals.store(arrivals, std::memory_order_release);
  while (other.arrivals.load(std::memory_order_acquire) < arrivals) {
  }
}

double MedianMicroseconds(Rank& own, Rank& other, size_t count, bool trades) {
  const size_t chunk = std::min(count, kRegionFloats);
  float *held = own.region, *away = other.region;
  std::fill_n(own.state, count, 1);
  std::vector<double> samples;
  for (int sample = 0; sample < kSamples; ++sample) {
    const auto start = std::chrono::steady_clock::now();
    for (int step = 0; step < kSteps; ++step) {
      for (float* part = own.state; part < own.state + count; part += chunk) {
        for (size_t i = 0; i < chunk; ++i) held[i] = part[i];
        Meet(own, other);
        if (trades) std::swap(held, away);
        for (size_t i = 0; i < chunk; ++i) part[i] += held[i];
      }
      for (size_t i = 0; i < count; ++i) own.state[i] /= 2;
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
    for (const bool trades : {true, false}) {
      const size_t count = kibibytes * 256;
      const std::jthread second([&] { MedianMicroseconds(ranks[1], ranks[0], count, trades); });
      std::printf("%zu KiB, %s: %.1f us a step\n", kibibytes, trades ? "traded" : "kept",
                  MedianMicroseconds(ranks[0], ranks[1], count, trades));
    }
  }
}
