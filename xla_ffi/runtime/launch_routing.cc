#include "runtime/launch_routing.h"

#include <algorithm>
#include <cstring>

namespace jra {
namespace {

constexpr size_t kMaxCount = 0x7fffffff;

Rows RowsOf(Bytes bytes, size_t count) {
  Require(count > 0 && count <= kMaxCount && bytes.size() <= kMaxRoutedBytes &&
              bytes.size() % count == 0 && bytes.size() / count <= kMaxCount,
          "a buffer is not made of its rows, or is too large");
  return {bytes.data(), static_cast<uint32_t>(count), static_cast<uint32_t>(bytes.size() / count)};
}

bool HasWholeWords(const Rows& rows) {
  return IsAligned(rows.base, kTileWordBytes) && rows.row_bytes % kTileWordBytes == 0;
}

bool Overlap(Bytes a, Bytes b) {
  return a.data() < b.data() + b.size() && b.data() < a.data() + a.size();
}

// `choices` has four bytes for each of this rank's.
Rows PlacesOf(const Routing& routing, const Group& group, Bytes choices) {
  const size_t count = size_t{routing.tokens} * routing.choices;
  const Rows places = RowsOf(routing.places, group.size);
  Require(count > 0 && routing.choices <= kMaxChoices && count * group.size <= kMaxCount &&
              choices.size() == count * sizeof(uint32_t) && places.row_bytes == choices.size(),
          "the sizes of its choices and its places do not match");
  return places;
}

// As few rounds for each block as will do, and then batches as small as those allow.
Schedule ScheduleOf(const Routing& routing, uint32_t parts, size_t row_bytes, uint32_t parcel_bytes,
                    uint32_t max_blocks) {
  const uint32_t stride = RoundUp(std::min<size_t>(row_bytes, kPartBytes), kTileWordBytes);
  const uint32_t most_tokens = std::min(parcel_bytes / stride, kMaxChoices / routing.choices);
  Require(size_t{routing.tokens} * parts <= kMaxCount, "it has too many tokens");
  const uint32_t blocks = ClampBlocks(max_blocks);
  const uint32_t turns = DivideUp(DivideUp(routing.tokens, most_tokens) * parts, blocks);
  const uint32_t batch_tokens = DivideUp(routing.tokens, turns * blocks / parts);
  const uint32_t rounds = DivideUp(routing.tokens, batch_tokens) * parts;
  return {.blocks = std::min(blocks, rounds),
          .rounds = rounds,
          .parts = Divisor::Of(parts),
          .tokens = routing.tokens,
          .batch_tokens = batch_tokens,
          .choices = Divisor::Of(routing.choices),
          .stride = stride};
}

Cargo CargoOf(const Routing& routing, Bytes input, Bytes output, uint32_t first_part) {
  const Rows from = RowsOf(input, routing.tokens), to = RowsOf(output, routing.capacity);
  Require(from.row_bytes == to.row_bytes, "the rows of its operand and its result differ in size");
  return {from, to, first_part, HasWholeWords(from) && HasWholeWords(to)};
}

uint32_t PartsUpTo(const Cargo& cargo) {
  return cargo.first_part + DivideUp(cargo.input.row_bytes, kPartBytes);
}

}  // namespace

void LaunchRagged(const Device& device, platform::Stream stream, const Group& group,
                  const Call& call, const RaggedCall& ragged) {
  const size_t row_bytes = ragged.row_bytes, index_bytes = ragged.send_sizes.size();
  Require(row_bytes > 0 && (ragged.index_bytes == 4 || ragged.index_bytes == 8),
          "its rows are empty, or its indices have an unknown type");
  const Rows input = RowsOf(ragged.input, ragged.input.size() / row_bytes);
  const Rows output = RowsOf(ragged.result, ragged.output.size() / row_bytes);
  const uint32_t slices = index_bytes / ragged.index_bytes / group.size;
  Require(input.row_bytes == row_bytes && output.row_bytes == row_bytes && slices > 0 &&
              slices * group.size <= kMaxSlices &&
              index_bytes == size_t{slices} * group.size * ragged.index_bytes &&
              ragged.input_offsets.size() == index_bytes &&
              ragged.output_offsets.size() == index_bytes &&
              ragged.recv_sizes.size() == index_bytes,
          "the sizes of its buffers do not match");
  Require(!Overlap(ragged.input, ragged.result), "its result would overwrite its operand");
  if (ragged.result.data() != ragged.output.data()) {
    // On the CPU, XLA has placed its copies before our pass makes a call, so that has no alias.
    Require(!platform::kIsGpu, "its result is not its output");
    std::memcpy(ragged.result.data(), ragged.output.data(), ragged.result.size());
  }
  // Evenly spread rows that fill a buffer give each block one tile for each rank. However short a
  // slice is, it takes a tile.
  const size_t most_tiles = std::min(ragged.input.size(), ragged.result.size()) / kTileBytes;
  const uint32_t blocks =
      std::min(std::max(DivideUp(most_tiles, group.size), slices), ClampBlocks(call.max_blocks));
  const RaggedArguments arguments = {.group = group,
                                     .input = input,
                                     .output = output,
                                     .input_offsets = ragged.input_offsets.data(),
                                     .send_sizes = ragged.send_sizes.data(),
                                     .output_offsets = ragged.output_offsets.data(),
                                     .recv_sizes = ragged.recv_sizes.data(),
                                     .index_bytes = ragged.index_bytes,
                                     .slices = slices,
                                     .blocks = blocks,
                                     .is_aligned = HasWholeWords(input) && HasWholeWords(output),
                                     .poison = call.poison};
  platform::Launch(device.hardware(), stream, call.code.for_any, blocks, platform::kMaxThreads,
                   &arguments);
}

void LaunchDispatch(const Device& device, platform::Stream stream, const Group& group,
                    const Call& call, const DispatchCall& dispatch) {
  const Routing& routing = dispatch.routing;
  const Rows places = PlacesOf(routing, group, dispatch.expert_ids);
  const size_t rank_experts = dispatch.group_sizes.size() / sizeof(uint32_t);
  Require(rank_experts > 0 && rank_experts * group.size <= kMaxExperts &&
              dispatch.dropped.size() == sizeof(uint32_t) && !dispatch.input.empty(),
          "it has no experts, too many, or empty tokens");
  const Cargo tokens = CargoOf(routing, dispatch.input, dispatch.output, 0);
  const Cargo scales =
      CargoOf(routing, dispatch.input_scales, dispatch.output_scales, PartsUpTo(tokens));
  const size_t longest = std::max(tokens.input.row_bytes, scales.input.row_bytes);
  const DispatchArguments arguments = {
      .group = group,
      .schedule = ScheduleOf(routing, PartsUpTo(scales), longest, platform::kBulkRegionBytes,
                             call.max_blocks),
      .cargo = {tokens, scales},
      .experts = static_cast<uint32_t>(rank_experts * group.size),
      .rank_experts = Divisor::Of(rank_experts),
      .expert_ids = dispatch.expert_ids.data(),
      .places = places,
      .group_sizes = dispatch.group_sizes.data(),
      .dropped = dispatch.dropped.data(),
      .poison = call.poison};
  platform::Launch(device.hardware(), stream, call.code.for_any, arguments.schedule.blocks,
                   platform::kMaxThreads, &arguments);
}

void LaunchCombine(const Device& device, platform::Stream stream, const Group& group,
                   const Call& call, const CombineCall& combine) {
  const Routing& routing = combine.routing;
  const Rows places = PlacesOf(routing, group, combine.weights);
  const Rows input = RowsOf(combine.input, routing.capacity);
  const Rows scales = RowsOf(combine.scales, routing.capacity);
  const Rows output = RowsOf(combine.output, routing.tokens);
  const uint32_t input_bytes = ElementBytes(combine.input_element);
  const size_t hidden = input.row_bytes / input_bytes;
  const uint32_t row_scales = std::max<uint32_t>(scales.row_bytes / sizeof(float), 1);
  Require(hidden > 0 && hidden % (kCombinedColumns * row_scales) == 0 &&
              hidden * sizeof(float) <= kMaxCount &&
              output.row_bytes == hidden * ElementBytes(combine.output_element) &&
              scales.row_bytes == (input_bytes == 1 ? row_scales * sizeof(float) : 0) &&
              HasWholeWords(input) && HasWholeWords(output),
          "its rows are not made of whole, aligned words, or their sizes do not match");
  const uint32_t stripes = hidden / kStripeColumns, sum_bytes = hidden * sizeof(float);
  const Schedule schedule =
      ScheduleOf(routing, DivideUp(sum_bytes, kPartBytes), sum_bytes, kSumsBytes, call.max_blocks);
  // The host's caches do better with one token's rows at a time.
  const uint32_t wave_tokens =
      platform::kIsGpu ? DivideUp(schedule.batch_tokens, kWaves / group.size) : 1;
  const CombineArguments arguments = {.group = group,
                                      .schedule = schedule,
                                      .input = input,
                                      .scales = scales,
                                      .output = output,
                                      .places = places,
                                      .weights = combine.weights.data(),
                                      .input_element = combine.input_element,
                                      .output_element = combine.output_element,
                                      .stripes = stripes,
                                      .scale_stripes = Divisor::Of(stripes / row_scales),
                                      .wave_tokens = Divisor::Of(wave_tokens),
                                      .poison = call.poison};
  platform::Launch(device.hardware(), stream, call.code.for_any, arguments.schedule.blocks,
                   platform::kMaxThreads, &arguments);
}

}  // namespace jra
