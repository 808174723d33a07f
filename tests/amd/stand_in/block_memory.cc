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

// The first entry that shares a byte with an access, in a map by address and size.
template <typename Map>
auto FindOverlapping(Map& map, uint64_t address, size_t bytes) {
  constexpr size_t kWidestAccess = interpreter::kLanes * 16;
  auto entry = map.lower_bound({address - kWidestAccess, 0});
  while (entry != map.end() && entry->first.first + entry->first.second <= address) ++entry;
  return entry != map.end() && entry->first.first < address + bytes ? entry : map.end();
}

}  // namespace

uint64_t BlockMemory::Soon() { return now_ + random_() % (random_() % 8 ? 64 : 4096); }

void BlockMemory::Enqueue(uint64_t due, Pending store) {
  const std::pair place(store.address, store.data.size());
  pending_at_[place] = pending_.emplace(Turn(due, stores_++), std::move(store)).first;
}

BlockMemory::Queue::iterator BlockMemory::Land(Queue::iterator store) {
  const auto& [wave, address, data] = store->second;
  CopyWords(Pointer(address), data.data(), data.size(), address);
  pending_at_.erase({address, data.size()});
  return pending_.erase(store);
}

void BlockMemory::LandOverlapping(uint64_t address, size_t bytes) {
  while (true) {
    const auto store = FindOverlapping(pending_at_, address, bytes);
    if (store == pending_at_.end()) return;
    Land(store->second);
  }
}

void BlockMemory::Load(uint64_t address, interpreter::Bytes data, bool coherent) {
  const Allocation* allocation = machine_.Check(gpu_, address, data.size());
  if (!allocation) {
    std::memcpy(data.data(), Pointer(address), data.size());
    return;
  }
  machine_.loads_from_host += allocation->owner == kHost;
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
  while (true) {
    const auto line = FindOverlapping(cache_, address, data.size());
    if (line == cache_.end()) break;
    cache_.erase(line);
  }
  const uint64_t due = coherent || random_() % 2 ? Soon() : kHeldBack;
  Enqueue(due, {wave, address, {data.begin(), data.end()}});
}

uint32_t BlockMemory::Swap(uint64_t address, uint32_t value) {
  machine_.Check(gpu_, address, sizeof(value));
  LandOverlapping(address, sizeof(value));
  return std::atomic_ref(*static_cast<uint32_t*>(Pointer(address))).exchange(value);
}

void BlockMemory::WriteBack(int wave) {
  for (auto next = pending_.lower_bound({kHeldBack, 0}); next != pending_.end();) {
    const auto store = next++;
    const int writer = store->second.wave;
    if (writer != wave && store->first.second >= awaited_[writer]) continue;
    store->second.wave = wave;  // which must now wait for it
    Enqueue(Soon(), std::move(pending_.extract(store).mapped()));
  }
}

void BlockMemory::AwaitStores(int wave) {
  awaited_[wave] = stores_;
  auto store = pending_.begin();
  while (store != pending_.end() && store->first.first != kHeldBack) {
    store = store->second.wave == wave ? Land(store) : std::next(store);
  }
}

uint64_t BlockMemory::Clock() {
  using Ticks = std::chrono::duration<uint64_t, std::ratio<1, kClockKilohertz * 1000>>;
  return std::chrono::duration_cast<Ticks>(std::chrono::steady_clock::now().time_since_epoch())
      .count();
}

void BlockMemory::AdvanceTo(uint64_t now) {
  now_ = now;
  while (!pending_.empty() && pending_.begin()->first.first <= now) Land(pending_.begin());
}

bool BlockMemory::Drain() {
  AdvanceTo(kHeldBack - 1);
  return pending_.empty();
}

void BlockMemory::Flush() {
  while (!pending_.empty()) Land(pending_.begin());
}

}  // namespace stand_in
