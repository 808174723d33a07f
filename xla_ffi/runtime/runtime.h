// This process's share of a host's devices.
//
// Arenas stay mapped until the process ends. So kernels can take their addresses by value, with no
// table to read first, and a graph that is replayed after shutdown still points at valid memory.
#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>

#include "runtime/device.h"
#include "runtime/fault_board.h"
#include "runtime/imports.h"
#include "runtime/rendezvous.h"
#include "runtime/reporter.h"
#include "runtime/watchdog.h"

namespace jra {

// A device of this host, in any process. Its slot is its index in the list of all of them.
struct Member {
  int64_t id;  // JAX's global id
  std::string name;
};

class Runtime {
 public:
  // Never destroyed: queued work may still call it while the process exits.
  static Runtime& Instance();

  // Set-up, while the runtime is stopped. Repeating a step that has succeeded does nothing.
  void SetMembers(std::vector<Member> members);
  void AddDevice(uint32_t slot, int xla_ordinal, int hardware);
  void Connect(uint32_t slot, uint32_t local_peer);
  void Import(uint32_t slot, uint32_t remote_peer, const platform::Handle& handle);
  Device& InSlot(uint32_t slot);

  // `open` has, for each slot, a bit for each slot that it may exchange data with.
  void Start(double timeout_seconds, std::vector<uint64_t> open, std::vector<Lifeline> lifelines,
             bool watch_interrupts);
  void SetTimeout(double seconds);
  // A wait that is still going on some seconds from now is a fault.
  void Hurry();
  void Stop();
  bool has_started() const { return has_started_; }

  // Null while the runtime is stopped, or if the device has no arena.
  Device* FindDevice(int xla_ordinal);
  // The device's peers in this process, among a group or among the devices with these ids.
  SlotSet LocalPeers(const Group& group) const;
  SlotSet LocalPeers(const Device& device, std::span<const int64_t> ids) const;

  // These throw std::runtime_error, with the cause and the cure.
  Device& DeviceFor(int xla_ordinal);
  // `groups` lists each group's size and then its members' ids.
  Group GroupOf(const Device& device, std::span<const int64_t> groups) const;
  void ThrowIfReported(const Device& device) const;

  // Describes a fault of one of this process's devices, or of those with these ids.
  std::optional<std::string> FindFault(const std::optional<std::vector<int64_t>>& ids = {});

  int64_t IdOf(uint32_t slot) const { return members_[slot].id; }
  bool IsLocal(uint32_t slot) const { return slot < kMaxSlots && local_slots_ >> slot & 1; }
  Reporter& reporter() { return reporter_; }
  FaultBoard& board() { return board_; }
  Rendezvous& rendezvous() { return rendezvous_; }

 private:
  void ReserveGraphMemory() const;
  void StopWatching();
  void Observe(Watchdog::Observation news);
  void AllowFor(std::chrono::steady_clock::duration suspension);
  SlotSet PostFaults();
  void PublishTimeout();
  // Follows the devices that gave up on a faulty one back to the first.
  Fault CauseOf(Fault fault) const;
  std::string Explain(const Device& device, Fault fault) const;

  std::vector<Member> members_;
  std::map<uint32_t, std::unique_ptr<Device>> devices_;
  std::map<int, Device*> by_ordinal_;
  SlotSet local_slots_ = 0;
  Imports imports_;
  std::vector<uint64_t> open_;
  std::atomic<double> timeout_seconds_ = 0;
  Reporter reporter_;
  Rendezvous rendezvous_;
  FaultBoard board_;
  std::atomic<bool> running_ = false;
  std::atomic<bool> has_started_ = false;
  std::atomic<std::chrono::steady_clock::time_point> hurry_from_;
  std::mutex observing_;
  // These are under `observing_`.
  bool is_interrupted_ = false;
  uint8_t beat_ = 0;
  std::chrono::duration<double> extension_ = {};  // of the timeout, for recent suspensions
  std::chrono::steady_clock::time_point last_resumed_;
  std::set<uint64_t> logged_;
  std::unique_ptr<Watchdog> watchdog_;
};

}  // namespace jra
