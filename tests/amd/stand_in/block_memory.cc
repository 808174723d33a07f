#include "stand_in/block_memory.h"

#include <atomic>
#include <chrono>
#include <cstring>

namespace stand_in {
namespace {

// Another process may be at the same memory, and aligned 8-byte words must stay whole.
void CopyWords(void* to, const void* from, size_t bytes, uint64_t shared_address) {
  std::atomic_thread_fence(std::memory_order_acq_rel);
  if ((shared_address | bytes) % 8 != 0) {
    std::memcpy(to, from, bytes);
    return;
  }
  for (size_t i = 0; i < bytes / 8; ++i) {
    static_cast<volatile uint64_t*>(to)[i] = static_cast<const volatile uint64_t*>(from)[i];
  }
}

void* Pointer(uint64_t address) { return reinterpret_cast<void*>(address); }

}  // namespace

uint64_t BlockMemory::Soon() { return now_ + random_() % (random_() % 8 ? 64 : 4096); }

template <typename Predicate>
void BlockMemory::Land(Predicate lands) {
  std::erase_if(pending_, [&](const Pending& store) {
    if (!lands(store)) return false;
    CopyWords(Pointer(store.address), store.data.data(), store.data.size(), store.address);
    return true;
  });
}

void BlockMemory::LandOverlapping(uint64_t address, size_t bytes) {
  Land([&](const Pending& store) {
    return store.address < address + bytes && address < store.address + store.data.size();
  });
}

void BlockMemory::Load(uint64_t address, interpreter::Bytes data, bool coherent) {
  if (!machine_.Check(gpu_, address, data.size())) {
    std::memcpy(data.data(), Pointer(address), data.size());
    return;
  }
  LandOverlapping(address, data.size());
  CopyWords(data.data(), Pointer(address), data.size(), address);
  if (coherent) return;
  const auto [line, _] = cache_.try_emplace({address, data.size()}, data.begin(), data.end());
  std::ranges::copy(line->second, data.begin());
}

void BlockMemory::Store(int wave, uint64_t address, interpreter::Bytes data, bool coherent) {
  const Allocation* allocation = machine_.Check(gpu_, address, data.size());
  if (!allocation) {
    std::memcpy(Pointer(address), data.data(), data.size());
    return;
  }
  if (machine_.dropping_writes.contains({gpu_, allocation->owner})) return;
  LandOverlapping(address, data.size());
  std::erase_if(cache_, [&](const auto& line) {
    return line.first.first < address + data.size() &&
           address < line.first.first + line.first.second;
  });
  const uint64_t due = coherent || random_() % 2 ? Soon() : kHeldBack;
  pending_.push_back({wave, due, address, {data.begin(), data.end()}});
}

uint32_t BlockMemory::Swap(uint64_t address, uint32_t value) {
  machine_.Check(gpu_, address, sizeof(value));
  LandOverlapping(address, sizeof(value));
  return std::atomic_ref(*static_cast<uint32_t*>(Pointer(address))).exchange(value);
}

void BlockMemory::WriteBack(int wave) {
  for (Pending& store : pending_) {
    if (store.wave == wave && store.due == kHeldBack) store.due = Soon();
  }
}

void BlockMemory::AwaitStores(int wave) {
  Land([&](const Pending& store) { return store.wave == wave && store.due != kHeldBack; });
}

uint64_t BlockMemory::Clock() {
  using Ticks = std::chrono::duration<uint64_t, std::ratio<1, kClockKilohertz * 1000>>;
  return std::chrono::duration_cast<Ticks>(std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

void BlockMemory::AdvanceTo(uint64_t now) {
  now_ = now;
  Land([&](const Pending& store) { return store.due <= now; });
}

void BlockMemory::Flush() {
  Land([](const Pending&) { return true; });
}

}  // namespace stand_in
