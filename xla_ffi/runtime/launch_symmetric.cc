#include "runtime/launch_symmetric.h"

#include <array>

namespace jra {
namespace {

constexpr uint32_t kWordBytes = platform::kBulkWordBytes;

// Up to this size one block moves the data and its signal. Beyond it, many blocks and a launch of
// the signal's own are faster.
constexpr uint32_t kMostBytesOfOneBlock = 32 << 10;

void LaunchPart(const Device& device, platform::Stream stream, const void* entry,
                TransferArguments arguments, uint32_t max_blocks) {
  Require(arguments.bytes <= kMaxBufferBytes, "an array is larger than 2 GiB");
  const uint32_t words = std::max(DivideUp(arguments.bytes, kWordBytes), 1u);
  const uint32_t block_words = BlockWords(words, max_blocks, platform::kMaxThreads);
  arguments.block_bytes = block_words * kWordBytes;
  platform::Launch(device.hardware(), stream, entry, DivideUp(words, block_words),
                   platform::kMaxThreads, &arguments);
}

}  // namespace

Registered RegisteredFor(const Group& group, const std::byte* id, uint32_t fingerprint) {
  uint64_t slots = 0;
  for (uint32_t rank = 0; rank < group.size; ++rank) {
    const uint32_t slot = rank == group.rank ? group.slot : group.slots[rank - (rank > group.rank)];
    slots |= uint64_t{slot} << rank * 8;
  }
  return {id, fingerprint, slots};
}

// A wait is launched before the data, and a signal after it. Both launches check every operand, so
// that a call with a bad signal moves no data.
void LaunchTransfer(const Device& device, platform::Stream stream, const Code& code,
                    TransferArguments arguments, uint32_t max_blocks) {
  if (arguments.signalling == Signalling::kNone) {
    arguments.signals = UINT32_MAX;  // There is none to check.
    return LaunchPart(device, stream, code.for_any, arguments, max_blocks);
  }
  if (arguments.bytes <= kMostBytesOfOneBlock || ClampBlocks(max_blocks) == 1) {
    return LaunchPart(device, stream, code.for_any, arguments, 1);
  }
  const bool signal_first = arguments.signalling == Signalling::kAwait;
  std::array parts = {arguments, arguments};
  parts[signal_first].signalling = Signalling::kNone;
  parts[!signal_first].bytes = 0;
  for (const TransferArguments& part : parts) {
    LaunchPart(device, stream, code.for_any, part, max_blocks);
  }
}

void LaunchDirectRead(const Device& device, platform::Stream stream, const Group& group,
                      const DirectReadCall& call) {
  const Code& code = call.code;
  const uint32_t word_bytes = code.word_bytes;
  DirectReadArguments arguments = {
      .group = group,
      .buffer = call.buffer,
      .offset = call.offset,
      .host_slots = device.slots(),
      .is_whole_group = call.is_whole_group,
      .input = SplitBuffer(
          {call.output.bytes.first(std::min<size_t>(call.bytes, call.output.bytes.size()))},
          code.input, group.size, word_bytes),
      .output = SplitBuffer(call.output, code.output, group.size, word_bytes),
      .poison = call.poison,
      .reduction = call.reduction};
  Require(arguments.input.buffer_bytes == call.bytes, "the result is smaller than the rows");
  arguments.input.base = nullptr;
  LaunchOverShards(device.hardware(), stream, code, call.max_blocks, arguments, call.offset);
}

}  // namespace jra
