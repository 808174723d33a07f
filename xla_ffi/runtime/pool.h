// The memory of one pool of symmetric buffers, as far as this process holds or maps it.
// jax_rocm_ar/_src/symmetric decides where each buffer lies, and when a step is safe.
#pragma once

#include <span>

#include "runtime/device.h"
#include "runtime/imports.h"

namespace jra {

class Pool {
 public:
  explicit Pool(size_t bytes) : bytes_(bytes) {}

  void Allocate(const Device& device);
  std::byte* Base(const Device& device) const { return own_.at(device.slot()).memory.get(); }
  platform::Handle Export(const Device& device) const;
  void Import(const Device& device, uint32_t peer, const platform::Handle& handle);
  // Peers must do this before an owner destroys its pool.
  void CloseImports();

  // Zeroes bytes [begin, end) on `device`, and lists the buffer whose data is at `offset`.
  struct Place {
    size_t begin;
    size_t offset;
    size_t end;
  };
  void Publish(Device& device, uint32_t index, uint64_t key, Place place,
               std::span<const uint32_t> group) const;

 private:
  size_t bytes_;
  std::map<uint32_t, platform::Shareable> own_;
  Imports imports_;
  std::map<std::pair<uint32_t, uint32_t>, std::byte*> imported_;  // by importer and owner
};

}  // namespace jra
