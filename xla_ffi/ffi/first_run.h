// Makes the threads of one process meet around the first run of each call site.
//
// A first run loads XLA's kernels and allocates. If one thread did that behind its waiting kernel,
// it could hold a driver lock that another thread needs to launch the other half.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <map>
#include <mutex>
#include <tuple>

namespace jra {

class FirstRuns {
 public:
  enum class Point { kBeforeProgram, kAfterLaunch };

  // The call site's next run is a first run.
  void Expect(uint32_t signature);
  // In a first run, waits until `threads` have come, or a few seconds have passed. `group` tells
  // the groups of one call apart.
  void Meet(uint32_t signature, uint32_t group, Point point, int64_t run, uint32_t threads);

 private:
  struct Meeting {
    uint64_t compilation = 0;
    int64_t run = 0;
    uint32_t arrived = 0;
  };

  std::mutex mutex_;
  std::condition_variable arrival_;
  std::map<uint32_t, uint64_t> compilations_;
  std::map<std::tuple<uint32_t, uint32_t, Point>, Meeting> meetings_;
};

}  // namespace jra
