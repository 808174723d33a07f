// How a test sets the stand-in up, injects faults and reads what happened. library.py calls these.
#include <algorithm>

#include "stand_in/process.h"

using namespace stand_in;

namespace {

template <typename Body>
auto Locked(Body body) {
  const std::scoped_lock lock(Process::Get().mutex);
  return body(Process::Get());
}

}  // namespace

extern "C" {

void StandInSetUp(const char* listings, const char* architecture, int compute_units) {
  Locked([&](Process& process) {
    process.machine.listings = listings;
    process.machine.architecture = architecture;
    process.machine.compute_units = compute_units;
  });
}

void StandInRunKernelsOfXla(const char* disassembler) {
  Locked([&](Process& process) { process.machine.disassembler = disassembler; });
}

void StandInShowGpu(int gpu) {
  Locked([&](Process& process) { process.machine.visible.push_back(gpu); });
}

void StandInLinkByPcie(int gpu, int peer) {
  Locked([&](Process& process) { process.machine.on_pcie.insert(std::minmax(gpu, peer)); });
}

void StandInUnlink(int gpu, int peer) {
  Locked([&](Process& process) { process.machine.unlinked.insert(std::minmax(gpu, peer)); });
}

void StandInDropWrites(int from, int to) {
  Locked([&](Process& process) { process.machine.dropping_writes.insert({from, to}); });
}

void StandInFail(const char* call, int gpu, hipError_t error) {
  Locked([&](Process& process) { process.injected[{call, gpu}] = error; });
}

void StandInStopFailing() {
  Locked([](Process& process) { process.injected.clear(); });
}

void StandInSeed(int seed, int devices, int launches) {
  Locked([&](Process& process) {
    std::map<int, int> launches_by_gpu;
    for (int device = 0; device < devices; ++device) {
      launches_by_gpu[process.machine.visible.at(device)] = launches;
    }
    process.scheduler.Seed(seed, launches_by_gpu);
  });
}

int StandInCountStreams(int priority) {
  return Locked([&](Process& process) {
    const auto has_it = [&](const auto& entry) { return entry.second->priority == priority; };
    return std::ranges::count_if(process.streams, has_it);
  });
}

int StandInTakeLoadsFromHost() {
  return Locked([](Process& process) { return std::exchange(process.machine.loads_from_host, 0); });
}

uint64_t StandInTrace() {
  return Locked([](Process& process) { return process.scheduler.trace(); });
}

const void* StandInEntry(const char* symbol) {
  return Locked([&](Process& process) -> const void* {
    for (const auto& [entry, function] : process.functions) {
      if (function.symbol == symbol) return entry;
    }
    return nullptr;
  });
}

// A line for each allocation of GPU memory that this process holds or maps.
const char* StandInMappings() {
  static thread_local std::string text;
  text.clear();
  Locked([&](Process& process) {
    for (const auto& [address, allocation] : process.machine.allocations) {
      if (allocation.kind == Allocation::kFreed || allocation.owner == kHost) continue;
      text += std::to_string(address) + ' ' + std::to_string(allocation.bytes) + ' ' +
              std::to_string(allocation.owner) + (allocation.imported ? " 1\n" : " 0\n");
    }
  });
  return text.c_str();
}

// Returns the launches, graph launches, violations and idle links since the last call, with a form
// feed after each.
const char* StandInTakeLog() {
  static thread_local std::string text;
  text.clear();
  Locked([&](Process& process) {
    for (const std::string& entry : std::exchange(process.log, {})) text += entry + '\f';
    for (const std::string& entry : process.scheduler.TakeIdleLinks())
      text += "idle " + entry + '\f';
  });
  return text.c_str();
}

}  // extern "C"
