// The mappings in this process of other processes' allocations, one allocation for each slot.
#pragma once

#include <map>

#include "platform/driver.h"

namespace jra {

class Imports {
 public:
  // Where the device `hardware` finds the allocation of `slot`. No handle is opened twice, unless
  // the platform needs that.
  std::byte* Open(int hardware, uint32_t slot, const platform::Handle& handle, size_t bytes) {
    auto mapping = mappings_.find(slot);
    if (mapping != mappings_.end() && platform::ImportServesPeers()) {
      platform::EnablePeerAccess(hardware, mapping->second.hardware);
    } else {
      mapping =
          mappings_.emplace(slot, Mapping{platform::Import(hardware, handle, bytes), hardware});
    }
    return mapping->second.memory.get();
  }

 private:
  struct Mapping {
    platform::Memory memory;
    int hardware;
  };

  std::multimap<uint32_t, Mapping> mappings_;
};

}  // namespace jra
