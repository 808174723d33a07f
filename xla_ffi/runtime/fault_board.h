// Which devices of the host have stopped after a fault. Each process writes a page that the others
// read, so the news needs neither a driver call nor a device that still works.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "protocol/fault.h"
#include "protocol/sizes.h"

namespace jra {

class FaultBoard {
 public:
  // These three are for a stopped runtime, and throw std::runtime_error.
  // Forgets all faults, and the pages of other processes.
  void Clear();
  // The descriptor of this process's page, which stays open.
  int Export();
  void Import(int descriptor);

  void Post(uint32_t slot, Fault fault);
  std::optional<Fault> Of(uint32_t slot) const;

 private:
  struct Page {
    std::atomic<uint64_t> faults[kMaxSlots];
  };

  static std::shared_ptr<Page> Map(int descriptor, int protection);

  int descriptor_ = -1;
  std::vector<std::shared_ptr<Page>> pages_ = {std::make_shared<Page>()};  // the own one first
};

}  // namespace jra
