// The host that the stand-in pretends to be, as one process sees it. A `gpu` is a physical index;
// a `device` is HIP's ordinal in this process.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

namespace stand_in {

using GpuPair = std::pair<int, int>;

inline constexpr int kHost = -1;

struct Allocation {
  enum Kind { kUncached, kCached, kCoherentHost, kCachedHost, kFreed };

  Kind kind;
  size_t bytes;
  int owner;       // whose memory it is: a gpu, or kHost
  int mapper;      // which gpu it was allocated or opened on in this process
  int descriptor;  // of its memfd
  int number;      // among its process's allocations; descriptors are reused
  bool imported;
};

struct Machine {
  // Addresses past an allocation's end still find it, up to this far, and so are refused.
  static constexpr size_t kGuardBytes = 1 << 20;

  // Null for memory that the stand-in did not allocate, such as XLA's buffers.
  const std::pair<const uint64_t, Allocation>* Find(uint64_t address) const;
  // Throws unless the gpu may make the access.
  const Allocation* Check(int gpu, uint64_t address, size_t bytes) const;

  std::string architecture;
  std::string listings;
  std::string disassembler;  // a command that writes the listings of one of XLA's code objects
  int compute_units = 0;
  std::vector<int> visible;
  std::set<GpuPair> on_pcie;
  std::set<GpuPair> unlinked;
  std::set<GpuPair> dropping_writes;  // from, to
  std::set<GpuPair> peer_access;      // from, to
  std::map<uint64_t, Allocation> allocations;
  mutable int64_t loads_from_host = 0;  // by the kernels' lanes
};

inline constexpr int kClockKilohertz = 25000;

}  // namespace stand_in
