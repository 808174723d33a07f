#include "runtime/launch.h"

#include <algorithm>
#include <bit>
#include <stdexcept>

namespace jra {
namespace {

void Require(bool condition, const char* problem) {
  if (!condition) throw std::runtime_error(std::string("Malformed call: ") + problem);
}

uint32_t DivideUp(uint32_t count, uint32_t divisor) { return (count + divisor - 1) / divisor; }
uint32_t RoundUp(uint32_t count, uint32_t unit) { return DivideUp(count, unit) * unit; }

Shards SplitBuffer(Buffer buffer, Split split, uint32_t ranks, uint32_t word_bytes) {
  Require(!buffer.bytes.empty() && buffer.bytes.size() <= kMaxBufferBytes,
          "a buffer is empty or larger than 2 GiB");
  std::byte* base = buffer.bytes.data();
  const uint32_t bytes = buffer.bytes.size();
  if (split == Split::kWhole) return {base, bytes, bytes, 0, bytes};
  if (split == Split::kSlices) {
    const uint32_t slice = RoundUp(DivideUp(bytes, ranks), word_bytes);
    return {base, bytes, slice, slice, slice};
  }
  Require(
      buffer.run_bytes > 0 && buffer.run_bytes <= bytes && bytes % (buffer.run_bytes * ranks) == 0,
      "a buffer does not split evenly among the ranks");
  const uint32_t run = buffer.run_bytes;
  // Exact for dividends below 2^31 (Granlund and Montgomery, 1994).
  const uint32_t shift = 31 + std::bit_width(run - 1);
  const uint32_t reciprocal = (uint64_t{1} << shift) / run + 1;
  return {base, bytes, bytes / ranks, run, run, run * (ranks - 1), reciprocal, shift};
}

bool IsRagged(const Shards& shards, uint32_t ranks, uint32_t word_bytes) {
  const bool aligned =
      !platform::kIsGpu || reinterpret_cast<uintptr_t>(shards.base) % word_bytes == 0;
  return !aligned || shards.run_bytes % word_bytes != 0 ||
         shards.shard_bytes * (shards.shard_stride ? ranks : 1) != shards.buffer_bytes;
}

}  // namespace

const Kernel& FindKernel(std::string_view name) {
  const auto found = std::ranges::find(Kernels(), name, &Kernel::name);
  Require(found != Kernels().end(), "no kernel has that name");
  return *found;
}

void LaunchCollective(const Device& device, platform::Stream stream, const Group& group,
                      const Call& call, Buffer input, Buffer output) {
  const Variants& variants = call.bulk ? call.kernel.bulk : call.kernel.packets;
  const uint32_t word_bytes = variants.word_bytes;
  CollectiveArguments arguments = {
      .group = group,
      .input = SplitBuffer(input, call.kernel.input, group.size, word_bytes),
      .output = SplitBuffer(output, call.kernel.output, group.size, word_bytes),
      .route = call.route,
      .poison = call.poison,
      .reduction = call.reduction};
  Require(arguments.input.shard_bytes == arguments.output.shard_bytes,
          "the sizes of the operand and the result do not match");

  // Alignment can differ between ranks, so it may choose the variant, but never the grid.
  const bool ragged = IsRagged(arguments.input, group.size, word_bytes) ||
                      IsRagged(arguments.output, group.size, word_bytes);
  const void* entry = ragged            ? variants.for_any
                      : group.size == 2 ? variants.for_2
                      : group.size == 4 ? variants.for_4
                      : group.size == 8 ? variants.for_8
                                        : variants.for_any;

  const uint32_t words = DivideUp(arguments.input.shard_bytes, word_bytes);
  const uint32_t max_blocks = std::clamp(call.max_blocks, 1u, platform::kMaxBlocks);
  const uint32_t block_words =
      RoundUp(std::max(DivideUp(words, max_blocks), std::min(call.min_block_words, words)),
              platform::kWaveSize);
  arguments.shard_words = words;
  arguments.block_words = block_words;
  // The extra wave tends the headers.
  const uint32_t threads = std::min(block_words + platform::kWaveSize, platform::kMaxThreads);
  platform::Launch(device.hardware(), stream, entry, DivideUp(words, block_words), threads,
                   &arguments);
}

}  // namespace jra
