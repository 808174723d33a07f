#include "runtime/launch_symmetric.h"

#include <array>

namespace jra {
namespace {

constexpr uint32_t kWordBytes = platform::kBulkWordBytes;

// Up to this size one block moves the data and its signal. Beyond it, many blocks and a launch of
// the signal's own are faster.
constexpr uint32_t kMostBytesOfOneBlock = 32 << 10;

void LaunchTransfer(const Device& device, platform::Stream stream, const void* entry,
                    TransferArguments arguments, uint32_t max_blocks) {
  Require(arguments.bytes <= kMaxBufferBytes, "an array is larger than 2 GiB");
  const uint32_t words = std::max(DivideUp(arguments.bytes, kWordBytes), 1u);
  const uint32_t block_words = BlockWords(words, max_blocks, platform::kMaxThreads);
  arguments.block_bytes = block_words * kWordBytes;
  platform::Launch(device.hardware(), stream, entry, DivideUp(words, block_words),
                   platform::kMaxThreads, &arguments);
}

// The data's launch, then the signal's, or the reverse. Both check every operand, so that a call
// with a bad signal moves no data.
void LaunchWithSignal(const Device& device, platform::Stream stream, const void* entry,
                      TransferArguments arguments, uint32_t max_blocks, bool signal_first) {
  if (arguments.signalling == Signalling::kNone) {
    arguments.signals = UINT32_MAX;  // There is none to check.
    return LaunchTransfer(device, stream, entry, arguments, max_blocks);
  }
  if (arguments.bytes <= kMostBytesOfOneBlock || ClampBlocks(max_blocks) == 1) {
    return LaunchTransfer(device, stream, entry, arguments, 1);
  }
  std::array parts = {arguments, arguments};
  parts[signal_first].signalling = Signalling::kNone;
  parts[!signal_first].bytes = 0;
  for (const TransferArguments& part : parts) {
    LaunchTransfer(device, stream, entry, part, max_blocks);
  }
}

}  // namespace

Registered RegisteredFor(const Group& group, const std::byte* ticket, uint32_t fingerprint) {
  uint64_t slots = 0;
  for (uint32_t rank = 0; rank < group.size; ++rank) {
    const uint32_t slot = rank == group.rank ? group.slot : group.slots[rank - (rank > group.rank)];
    slots |= uint64_t{slot} << rank * 8;
  }
  return {ticket, fingerprint, slots};
}

void LaunchPut(const Device& device, platform::Stream stream, TransferArguments arguments,
               uint32_t max_blocks) {
  LaunchWithSignal(device, stream, PutEntry(), arguments, max_blocks, /*signal_first=*/false);
}

void LaunchGet(const Device& device, platform::Stream stream, TransferArguments arguments,
               uint32_t max_blocks) {
  LaunchWithSignal(device, stream, GetEntry(), arguments, max_blocks, /*signal_first=*/true);
}

void LaunchPull(const Device& device, platform::Stream stream, const Group& group,
                const PullCall& call) {
  const auto kernel = std::ranges::find(PullKernels(), call.algorithm, &PullKernel::name);
  Require(kernel != PullKernels().end(), "no kernel has that name");
  Require(call.is_whole_group || kernel->name != "two_shot_bulk", "its group is too small");
  const uint32_t word_bytes = kernel->variants.word_bytes;
  PullArguments arguments = {
      .group = group,
      .buffer = call.buffer,
      .offset = call.offset,
      .host_slots = device.slots(),
      .is_whole_group = call.is_whole_group,
      .input = SplitBuffer(
          {call.output.bytes.first(std::min<size_t>(call.bytes, call.output.bytes.size()))},
          kernel->input, group.size, word_bytes),
      .output = SplitBuffer(call.output, kernel->output, group.size, word_bytes),
      .poison = call.poison,
      .reduction = call.reduction};
  Require(arguments.input.buffer_bytes == call.bytes &&
              arguments.input.shard_bytes == arguments.output.shard_bytes,
          "the sizes of the rows and the result do not match");
  arguments.input.base = nullptr;

  const bool ragged = call.offset % word_bytes != 0 ||
                      IsRagged(arguments.input, group.size, word_bytes) ||
                      IsRagged(arguments.output, group.size, word_bytes);
  const uint32_t words = DivideUp(arguments.input.shard_bytes, word_bytes);
  arguments.shard_words = words;
  arguments.block_words =
      BlockWords(words, call.max_blocks, call.min_block_words ? call.min_block_words : 256);
  platform::Launch(device.hardware(), stream, ChooseVariant(kernel->variants, group.size, ragged),
                   DivideUp(words, arguments.block_words), ThreadsFor(arguments.block_words),
                   &arguments);
}

void LaunchControl(const Device& device, platform::Stream stream, const TableArguments& arguments) {
  platform::Launch(device.hardware(), stream, arguments.table ? FillTableEntry() : BarrierEntry(),
                   1, platform::kWaveSize, &arguments);
}

}  // namespace jra
