// A thread that watches for what kernels cannot see: a peer's process ending, Ctrl-C, and
// the suspension of its own.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <thread>
#include <vector>

namespace jra {

// A socket to another process of the host, which closes when that process exits or shuts down.
struct Lifeline {
  int descriptor;
  uint64_t slots;  // a bit for each of its devices
};

class Watchdog {
 public:
  struct Observation {
    uint64_t departed_slots;
    uint64_t dead_slots;
    bool interrupted;                               // Ctrl-C was pressed in the last few seconds
    std::chrono::steady_clock::duration suspended;  // since the last observation
  };

  // Calls `observe` some twenty times a second. The caller keeps the sockets open.
  Watchdog(std::vector<Lifeline> lifelines, bool watch_interrupts,
           std::function<void(Observation)> observe);
  ~Watchdog();

 private:
  void Watch(std::vector<Lifeline> lifelines, const std::function<void(Observation)>& observe);

  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace jra
