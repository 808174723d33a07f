#include "ffi/first_run.h"

#include <chrono>

namespace jra {

void FirstRuns::Expect(uint32_t signature) {
  const std::scoped_lock lock(mutex_);
  ++compilations_[signature];
}

void FirstRuns::Meet(uint32_t signature, uint32_t group, Point point, int64_t run,
                     uint32_t threads) {
  std::unique_lock lock(mutex_);
  const uint64_t compilation = compilations_[signature];
  Meeting& meeting = meetings_[{signature, group, point}];
  if (meeting.compilation != compilation) meeting = {compilation, run, 0};
  if (meeting.run != run || meeting.arrived >= threads) return;
  ++meeting.arrived;
  arrival_.notify_all();
  // A thread that never comes is for the kernel to report.
  const auto all_came = [&] { return meeting.run != run || meeting.arrived >= threads; };
  if (!arrival_.wait_for(lock, std::chrono::seconds(10), all_came)) meeting.arrived = threads;
}

}  // namespace jra
