// Interleaves the launches on all GPUs of a process. Whichever thread waits for one does the work.
#pragma once

#include <list>
#include <memory>

#include "stand_in/grid.h"

namespace stand_in {

struct Stream {
  int gpu;
  std::deque<Launch> queued = {};
  std::unique_ptr<Grid> running = nullptr;

  bool idle() const { return !running && queued.empty(); }
};

class Scheduler {
 public:
  explicit Scheduler(const Machine& machine) : machine_(machine) {}

  // From now on the seed alone decides the interleaving: nothing runs while a GPU is idle that has
  // yet to get its number of launches.
  void Seed(uint64_t seed, std::map<int, int> launches_by_gpu);

  void Submit(Stream& stream, Launch launch);
  // Takes one turn. False if there was nothing to do but to wait for another thread or process.
  bool Step();
  // Drops all work, as a GPU does after a fault.
  void Abandon();

  // A hash of the order of all turns since Seed.
  uint64_t trace() const { return trace_; }

 private:
  bool AwaitsLaunch() const;
  void StartNext(Stream& stream);

  const Machine& machine_;
  std::vector<Stream*> busy_;
  std::map<int, int> launches_to_come_;
  std::map<int, uint64_t> started_;
  uint64_t seed_ = 0;
  uint64_t now_ = 0;
  uint64_t trace_ = 0;
  int idle_turns_ = 0;
};

}  // namespace stand_in
