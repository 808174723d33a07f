// One of this process's devices: its arena, and its way to the arenas of its peers.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <vector>

#include "platform/driver.h"
#include "protocol/arena.h"
#include "protocol/fault.h"

namespace jra {

class Device {
 public:
  // Allocates the arena and loads every kernel. `slots` is the number of devices on the host.
  Device(int hardware, uint32_t slot, uint32_t slots);

  int hardware() const { return hardware_; }
  uint32_t slot() const { return slot_; }
  uint32_t slots() const { return slots_; }
  const platform::Shareable& arena() const { return arena_; }
  bool Reaches(uint32_t peer) const { return arenas_[peer] != nullptr; }
  void Attach(uint32_t peer, std::byte* arena);

  // These need every rank of the host to be idle.
  void Reset();
  void SetEpochs(uint32_t epoch);
  void Greet(uint32_t peer, uint64_t greeting);
  std::vector<uint64_t> Greetings();

  void Zero(std::byte* memory, size_t bytes);
  // Kernels that start after this see the entry.
  void List(uint32_t index, const DirectoryEntry& entry);
  // Clears only its key: a running kernel that has seen the key must still find the addresses.
  void Unlist(uint32_t index);

  // A wait that lasts longer ends with a fault of that kind. For `beat`, see kBeatMask.
  void SetTimeout(double seconds, FaultKind kind, uint8_t beat);
  // The same bound for a wait of the host's, which also ends with a fault, Ctrl-C or shutdown().
  bool MayWaitLonger(std::chrono::duration<double> waited) const;
  void MarkDeparted(uint64_t slots, uint64_t dead_slots);

  // What a kernel of this device has reported. Costs one load.
  std::optional<Fault> ReportedFault() const;
  // Also what a peer has reported to this device. On a GPU it costs a copy.
  std::optional<Fault> AnyFault();
  uint32_t PeerSignature(uint32_t peer) const;
  // For a fault that the host has found.
  void Report(Fault fault);

  // Adds the device in `peer` as the group's next rank.
  void Join(Group& group, uint32_t peer) const;

  // A GPU's stream keeps calls apart. On the CPU this does, should two programs run at once.
  std::mutex& turn() { return turn_; }

 private:
  void Write(uint64_t* address, uint64_t word);
  DirectoryEntry& Entry(uint32_t index) const;
  Control* control() const { return arenas_[slot_]; }
  HostPage& page() const { return *reinterpret_cast<HostPage*>(page_.get()); }

  int hardware_;
  uint32_t slot_;
  uint32_t slots_;
  double ticks_per_second_;
  std::shared_ptr<void> stream_;
  platform::Shareable arena_;
  platform::Memory page_;
  std::array<Control*, kMaxSlots> arenas_ = {};
  std::mutex turn_;
};

}  // namespace jra
