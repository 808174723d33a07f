// What every launch works out: the shards of its buffers, its variant and its grid.
#pragma once

#include <algorithm>
#include <span>

#include "kernels/catalogue.h"
#include "platform/driver.h"

namespace jra {

struct Buffer {
  std::span<std::byte> bytes;
  size_t run_bytes = 0;  // for Split::kRuns: how much of a shard is contiguous
};

// Throws std::runtime_error unless `condition` holds.
void Require(bool condition, const char* problem);

inline uint32_t DivideUp(uint32_t count, uint32_t divisor) {
  return (count + divisor - 1) / divisor;
}
inline uint32_t RoundUp(uint32_t count, uint32_t unit) { return DivideUp(count, unit) * unit; }

Shards SplitBuffer(Buffer buffer, Split split, uint32_t ranks, uint32_t word_bytes);
bool IsAligned(const std::byte* address, uint32_t bytes);
bool IsUnaligned(const Shards& shards, uint32_t ranks, uint32_t word_bytes);
const void* ChooseVariant(const Code& code, uint32_t ranks, bool unaligned);

inline uint32_t ClampBlocks(uint32_t blocks) {
  return std::clamp(blocks, 1u, platform::kMaxBlocks);
}

// How many of `words` each block owns.
uint32_t BlockWords(uint32_t words, uint32_t max_blocks, uint32_t min_block_words);
uint32_t ThreadsFor(uint32_t words);

// Gives each block its words of every shard, and launches. Alignment can differ between ranks, so
// it may choose the variant, but never the grid.
template <typename Arguments>
void LaunchOverShards(int hardware, platform::Stream stream, const Code& code, uint32_t max_blocks,
                      Arguments& arguments, uint32_t offset = 0) {
  Require(arguments.input.shard_bytes == arguments.output.shard_bytes,
          "the sizes of the operand and the result do not match");
  const uint32_t ranks = arguments.group.size, word_bytes = code.word_bytes;
  const bool unaligned = offset % word_bytes || IsUnaligned(arguments.input, ranks, word_bytes) ||
                         IsUnaligned(arguments.output, ranks, word_bytes);
  const uint32_t words = arguments.shard_words = DivideUp(arguments.input.shard_bytes, word_bytes);
  arguments.block_words = BlockWords(words, max_blocks, code.min_block_words);
  platform::Launch(hardware, stream, ChooseVariant(code, ranks, unaligned),
                   DivideUp(words, arguments.block_words), ThreadsFor(arguments.block_words),
                   &arguments);
}

}  // namespace jra
