#include "runtime/pool.h"

#include <algorithm>
#include <stdexcept>

namespace jra {

void Pool::Allocate(const Device& device) {
  own_.emplace(device.slot(), platform::AllocateShareable(device.hardware(), bytes_));
}

platform::Handle Pool::Export(const Device& device) const {
  return platform::Export(device.hardware(), own_.at(device.slot()));
}

void Pool::Import(const Device& device, uint32_t peer, const platform::Handle& handle) {
  imported_[{device.slot(), peer}] = imports_.Open(device.hardware(), peer, handle, bytes_);
}

void Pool::CloseImports() {
  imported_.clear();
  imports_ = {};
}

void Pool::Publish(Device& device, uint32_t index, uint64_t key, Place place,
                   std::span<const uint32_t> group) const {
  if (place.begin > place.offset || place.offset > place.end || place.end > bytes_) {
    throw std::runtime_error("a buffer lies outside its pool");
  }
  DirectoryEntry entry = {
      .key = key,
      .offset = place.offset,
      .position = static_cast<uint64_t>(std::ranges::find(group, device.slot()) - group.begin())};
  for (const uint32_t slot : group) {
    const auto local = own_.find(slot);
    std::byte* pool =
        local != own_.end() ? local->second.memory.get() : imported_.at({device.slot(), slot});
    entry.addresses[slot] = pool + place.offset;
  }
  device.Zero(Base(device) + place.begin, place.end - place.begin);
  device.List(index, entry);
}

}  // namespace jra
