// Launches the kernels of symmetric buffers. Everything throws std::runtime_error.
#pragma once

#include "kernels/symmetric_arguments.h"
#include "runtime/device.h"
#include "runtime/grids.h"

namespace jra {

Registered RegisteredFor(const Group& group, const std::byte* ticket, uint32_t fingerprint);

// These two work out `arguments.block_bytes`.
void LaunchPut(const Device& device, platform::Stream stream, TransferArguments arguments,
               uint32_t max_blocks);
void LaunchGet(const Device& device, platform::Stream stream, TransferArguments arguments,
               uint32_t max_blocks);

struct PullCall {
  std::string_view algorithm;
  Registered buffer;
  uint32_t offset;
  uint32_t bytes;
  Buffer output;
  uint32_t max_blocks;
  bool is_whole_group;           // of the pool
  uint32_t min_block_words = 0;  // 0 for the usual number
  Reduction reduction = {};
  uint64_t poison = 0;
};

void LaunchPull(const Device& device, platform::Stream stream, const Group& group,
                const PullCall& call);

// A barrier, or with `arguments.table` the filling of that.
void LaunchControl(const Device& device, platform::Stream stream, const TableArguments& arguments);

}  // namespace jra
