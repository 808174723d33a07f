#include "stand_in/machine.h"

#include <stdexcept>

namespace stand_in {

const std::pair<const uint64_t, Allocation>* Machine::Find(uint64_t address) const {
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return nullptr;
  --found;
  return address < found->first + found->second.bytes + kGuardBytes ? &*found : nullptr;
}

const Allocation* Machine::Check(int gpu, uint64_t address, size_t bytes) const {
  if (address < kGuardBytes) throw std::runtime_error("access through a null pointer");
  const auto* found = Find(address);
  if (!found) return nullptr;
  const auto& [base, allocation] = *found;
  if (allocation.kind == Allocation::kFreed) throw std::runtime_error("access to unmapped memory");
  if (address + bytes > base + allocation.bytes) {
    throw std::runtime_error("access past the end of an allocation");
  }
  if (allocation.kind == Allocation::kCachedHost) {
    throw std::runtime_error("a kernel uses host memory that is not coherent");
  }
  if (allocation.kind == Allocation::kCoherentHost) return &allocation;
  if (gpu != allocation.mapper && !peer_access.contains({gpu, allocation.mapper})) {
    throw std::runtime_error("access to a peer that was not enabled");
  }
  if (gpu != allocation.owner && allocation.kind == Allocation::kCached) {
    throw std::runtime_error("memory that a peer touches is not uncached");
  }
  return &allocation;
}

}  // namespace stand_in
