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

bool IsAligned(const std::byte* address, uint32_t bytes) {
  return !platform::kIsGpu || reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

bool IsRagged(const Shards& shards, uint32_t ranks, uint32_t word_bytes) {
  return !IsAligned(shards.base, word_bytes) || shards.run_bytes % word_bytes != 0 ||
         shards.shard_bytes * (shards.shard_stride ? ranks : 1) != shards.buffer_bytes;
}

const void* ChooseVariant(const Variants& variants, uint32_t ranks, bool ragged) {
  if (ragged) return variants.for_any;
  return ranks == 2   ? variants.for_2
         : ranks == 4 ? variants.for_4
         : ranks == 8 ? variants.for_8
                      : variants.for_any;
}

uint32_t MaxBlocks(const Call& call) {
  return std::clamp(call.max_blocks, 1u, platform::kMaxBlocks);
}

// With fewer words a block is not worth its start; with more, its stores queue behind each other.
uint32_t MinBlockWords(const Call& call) {
  return call.min_block_words ? call.min_block_words : call.bulk ? 256 : 128;
}

// The extra wave tends the headers.
uint32_t ThreadsFor(uint32_t words) {
  return std::min(RoundUp(words, platform::kWaveSize) + platform::kWaveSize, platform::kMaxThreads);
}

void CheckBuffers(const NormCall& norm, uint32_t rows) {
  const size_t elements = size_t{rows} * norm.hidden;
  const bool quantized = ElementBytes(norm.normed_element) == 1;
  Require(elements > 0 && norm.input.size() <= kMaxBufferBytes &&
              norm.input.size() == elements * ElementBytes(norm.element) &&
              norm.residual.size() == norm.input.size() &&
              norm.new_residual.size() == norm.input.size() &&
              norm.weight.size() == size_t{norm.hidden} * ElementBytes(norm.weight_element) &&
              norm.normed.size() == elements * ElementBytes(norm.normed_element) &&
              norm.scales.size() == (quantized ? rows * sizeof(float) : 0),
          "the sizes of a norm's buffers do not match");
}

// A few rows would leave most of the GPU idle, so teams of blocks share them.
uint32_t TeamShift(const NormCall& norm, uint32_t rows, uint32_t max_blocks) {
  constexpr uint32_t kMinPartBytes = 2048;
  constexpr uint32_t kPartAlignment = 64;
  uint32_t shift = 0;
  for (uint32_t team = 2; team <= std::min(kMaxTeam, max_blocks / rows); team *= 2, ++shift) {
    if (norm.hidden % (team * kPartAlignment) != 0) break;
    if (norm.hidden / team * ElementBytes(norm.element) < kMinPartBytes) break;
  }
  return shift;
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
  const void* entry = ChooseVariant(variants, group.size, ragged);

  const uint32_t words = DivideUp(arguments.input.shard_bytes, word_bytes);
  const uint32_t block_words =
      RoundUp(std::max(DivideUp(words, MaxBlocks(call)), std::min(MinBlockWords(call), words)),
              platform::kWaveSize);
  arguments.shard_words = words;
  arguments.block_words = block_words;
  platform::Launch(device.hardware(), stream, entry, DivideUp(words, block_words),
                   ThreadsFor(block_words), &arguments);
}

void LaunchNorm(const Device& device, platform::Stream stream, const Group& group, const Call& call,
                const NormCall& norm) {
  const Variants& variants = call.bulk ? call.kernel.bulk : call.kernel.packets;
  const uint32_t element_bytes = ElementBytes(norm.element);
  const uint32_t rows =
      norm.input.size() / std::max(size_t{norm.hidden} * element_bytes, size_t{1});
  CheckBuffers(norm, rows);

  // The grid fixes the order in which squares are summed, so it does not depend on the algorithm.
  const uint32_t block_rows = DivideUp(rows, MaxBlocks(call));
  const uint32_t team_shift = TeamShift(norm, rows, MaxBlocks(call));
  const uint32_t columns = norm.hidden >> team_shift;
  const uint32_t segment_bytes = block_rows * columns * element_bytes;
  const Shards segment = SplitBuffer({norm.input.first(segment_bytes)}, call.kernel.input,
                                     group.size, variants.word_bytes);
  const NormArguments arguments = {
      .group = group,
      .segment = segment,
      .shard_words = DivideUp(segment.shard_bytes, variants.word_bytes),
      .rows = rows,
      .block_rows = block_rows,
      .team_shift = team_shift,
      .columns = columns,
      .element = norm.element,
      .weight_element = norm.weight_element,
      .normed_element = norm.normed_element,
      .epsilon = norm.epsilon,
      .residual = norm.residual.data(),
      .weight = norm.weight.data(),
      .normed = norm.normed.data(),
      .new_residual = norm.new_residual.data(),
      .scales = norm.scales.data(),
      .reduction = call.reduction};

  bool ragged = IsRagged(segment, group.size, variants.word_bytes) || rows % block_rows != 0 ||
                columns % kNormColumns != 0;
  for (const auto buffer : {norm.residual, norm.weight, norm.normed, norm.new_residual}) {
    ragged |= !IsAligned(buffer.data(), platform::kBulkWordBytes);
  }
  platform::Launch(device.hardware(), stream, ChooseVariant(variants, group.size, ragged),
                   DivideUp(rows, block_rows) << team_shift, ThreadsFor(DivideUp(segment_bytes, 8)),
                   &arguments);
}

}  // namespace jra
