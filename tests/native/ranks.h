// One process with several ranks and no JAX: a device, a stream and a thread for each.
#pragma once

#include <functional>
#include <numeric>
#include <thread>
#include <vector>

#include "runtime/launch.h"
#include "runtime/launch_symmetric.h"
#include "runtime/pool.h"
#include "runtime/runtime.h"

namespace jra::testing {

class Ranks {
 public:
  // Rank r runs on GPU r % gpus.
  explicit Ranks(int gpus) {
    std::vector<Member> members;
    for (uint32_t rank = 0; rank < kMaxRanks; ++rank) members.push_back({rank, "a thread"});
    runtime_.SetMembers(members);
    for (uint32_t rank = 0; rank < kMaxRanks; ++rank) {
      runtime_.AddDevice(rank, rank, rank % gpus);
      streams_.push_back(platform::CreateStream(rank % gpus));
    }
    for (uint32_t rank = 0; rank < kMaxRanks; ++rank) {
      for (uint32_t peer = 0; peer < kMaxRanks; ++peer) runtime_.Connect(rank, peer);
    }
    Restart();
  }

  void Restart(double timeout_seconds = 20) {
    runtime_.Stop();
    runtime_.board().Clear();
    for (uint32_t rank = 0; rank < kMaxRanks; ++rank) device(rank).Reset();
    runtime_.Start(timeout_seconds, std::vector<uint64_t>(kMaxRanks, ~uint64_t{0}), {}, false);
  }

  Runtime& runtime() { return runtime_; }
  Device& device(uint32_t rank) { return runtime_.InSlot(rank); }
  platform::Stream stream(uint32_t rank) const { return streams_[rank].get(); }

  Group GroupOf(uint32_t rank, const std::vector<int64_t>& members, uint32_t signature) {
    std::vector<int64_t> groups = {static_cast<int64_t>(members.size())};
    for (const int64_t member : members) groups.push_back(member);
    Group group = runtime_.GroupOf(device(rank), groups);
    group.signature = signature;
    return group;
  }

  static std::vector<int64_t> First(uint32_t count) {
    std::vector<int64_t> members(count);
    std::iota(members.begin(), members.end(), 0);
    return members;
  }

  // Returns when each rank's stream is idle.
  void OnThreads(uint32_t count, const std::function<void(uint32_t)>& body) {
    std::vector<std::jthread> threads;
    for (uint32_t rank = 0; rank < count; ++rank) {
      threads.emplace_back([&, rank] {
        body(rank);
        platform::Synchronize(device(rank).hardware(), stream(rank));
      });
    }
  }

  void Copy(uint32_t rank, void* to, const void* from, size_t bytes) {
    platform::Copy(device(rank).hardware(), stream(rank), to, from, bytes);
  }

 private:
  Runtime& runtime_ = Runtime::Instance();
  std::vector<std::shared_ptr<void>> streams_;
};

// The only buffer of a pool on the first `count` ranks.
class SymmetricBuffer {
 public:
  SymmetricBuffer(Ranks& ranks, uint32_t count, size_t bytes, uint32_t signals)
      : offset_(kScratchBytes + RoundUp(signals * sizeof(SignalWords), 256)),
        pool_(offset_ + bytes) {
    std::vector<uint32_t> slots(count);
    std::iota(slots.begin(), slots.end(), 0);
    for (const uint32_t slot : slots) pool_.Allocate(ranks.device(slot));
    for (const uint32_t slot : slots) {
      Device& device = ranks.device(slot);
      pool_.Publish(device, kBufferId.index, uint64_t{kBufferId.serial} << 32 | kFingerprint,
                    {kScratchBytes, offset_, offset_ + bytes}, slots);
      ids_.push_back(platform::AllocateShareable(device.hardware(), sizeof(BufferId)));
      ranks.Copy(slot, ids_[slot].memory.get(), &kBufferId, sizeof(BufferId));
    }
  }

  Registered For(const Group& group) const {
    return RegisteredFor(group, ids_[group.slot].memory.get(), kFingerprint);
  }

  std::byte* Data(const Device& device) const { return pool_.Base(device) + offset_; }

 private:
  static constexpr BufferId kBufferId = {3, 5};
  static constexpr uint32_t kFingerprint = 7;

  size_t offset_;
  jra::Pool pool_;
  std::vector<platform::Shareable> ids_;
};

}  // namespace jra::testing
