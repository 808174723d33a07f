// Launches the kernels of symmetric buffers. Everything throws std::runtime_error.
#pragma once

#include "kernels/symmetric/arguments.h"
#include "runtime/device.h"
#include "runtime/grids.h"

namespace jra {

Registered RegisteredFor(const Group& group, const std::byte* id, uint32_t fingerprint);

// For a put or a get. It works out `arguments.block_bytes`.
void LaunchTransfer(const Device& device, platform::Stream stream, const Code& code,
                    TransferArguments arguments, uint32_t max_blocks);

struct DirectReadCall {
  Code code;
  Registered buffer;
  uint32_t offset;
  uint32_t bytes;
  Buffer output;
  uint32_t max_blocks;
  bool is_whole_group;  // of the pool
  Reduction reduction = {};
  uint64_t poison = 0;
};

void LaunchDirectRead(const Device& device, platform::Stream stream, const Group& group,
                      const DirectReadCall& call);

}  // namespace jra
