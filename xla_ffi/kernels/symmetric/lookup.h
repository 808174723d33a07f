// Reads a symmetric buffer's entry in the directory.
#pragma once

#include "kernels/symmetric/arguments.h"
#include "protocol/waiting.h"

namespace jra {

template <typename T>
JRA_DEVICE T LoadField(const T& field) {
  return platform::LoadData<T>(reinterpret_cast<const std::byte*>(&field));
}

// Whatever the id holds, the loads stay inside the directory. Use none of them unless IsLive.
class Lookup {
 public:
  JRA_DEVICE Lookup(const Group& group, const Registered& buffer)
      : entry_(group.control->directory[platform::LoadData<uint32_t>(buffer.id) % kMaxBuffers]),
        slots_(buffer.slots),
        key_(LoadField(entry_.key)),
        expected_(uint64_t{platform::LoadData<uint32_t>(buffer.id + offsetof(BufferId, serial))}
                      << 32 |
                  buffer.fingerprint) {}

  JRA_DEVICE bool IsLive() const { return key_ == expected_; }
  JRA_DEVICE uint64_t Offset() const { return LoadField(entry_.offset); }
  JRA_DEVICE uint32_t Position() const { return LoadField(entry_.position); }
  JRA_DEVICE std::byte* DataOf(uint32_t rank) const {
    return LoadField(entry_.addresses[(slots_ >> rank % kMaxRanks * 8) % kMaxSlots]);
  }

 private:
  const DirectoryEntry& entry_;
  uint64_t slots_;
  uint64_t key_;
  uint64_t expected_;
};

}  // namespace jra
