#include "runtime/launch_bucket.h"

#include <algorithm>

#include "runtime/grids.h"

namespace jra {
namespace {

constexpr size_t kMaxElements = kMaxBufferBytes / sizeof(float);

std::byte* Checked(std::span<std::byte> buffer, size_t count, Element element = Element::kFloat32) {
  if (buffer.empty()) return nullptr;
  Require(buffer.size() == count * ElementBytes(element), "a bucket's buffer has the wrong size");
  Require(IsAligned(buffer.data(), 4 * ElementBytes(element)),
          "a bucket's buffer is not aligned to four elements");
  return buffer.data();
}

}  // namespace

BucketLaunch::BucketLaunch(const Group& group, BucketTypes types, bool scatters, bool gathers)
    : arguments_{.group = group,
                 .scatters = scatters,
                 .gathers = gathers,
                 .gradient = types.gradient,
                 .gradient_wire = types.gradient_wire,
                 .parameter = types.parameter,
                 .parameter_wire = types.parameter_wire,
                 .moment = types.moment} {}

void BucketLaunch::AddLeaf(size_t size, bool decayed, std::span<std::byte> gradient,
                           std::span<std::byte> parameter) {
  BucketArguments& bucket = arguments_;
  const uint32_t leaf = bucket.leaves++;
  const size_t slice = DivideUp(size, bucket.group.size * kSliceUnit) * kSliceUnit;
  Require(leaf < kMaxLeaves && size > 0 && size <= kMaxElements &&
              bucket.offsets[leaf] + slice <= kMaxElements,
          "a leaf is empty, or its bucket is too large");
  bucket.tiles += DivideUp(slice, kTileElements);
  bucket.decayed[leaf / 32] |= uint32_t{decayed} << leaf % 32;
  bucket.sizes[leaf] = size;
  bucket.first_tiles[leaf + 1] = bucket.tiles;
  bucket.offsets[leaf + 1] = bucket.offsets[leaf] + slice;
  bucket.gradients[leaf] = Checked(gradient, size, bucket.gradient);
  bucket.parameters[leaf] = Checked(parameter, size, bucket.parameter);
}

void BucketLaunch::Launch(const Device& device, platform::Stream stream, const Code& code,
                          uint32_t blocks, const BucketBuffers& buffers) {
  Require(blocks > 0 && blocks <= platform::kMaxBlocks, "its grid is too large");
  BucketArguments& bucket = arguments_;
  // The kernel searches the whole table.
  std::ranges::fill(std::span(bucket.first_tiles).subspan(bucket.leaves), bucket.tiles);
  bucket.block_tiles = DivideUp(bucket.tiles, blocks);

  const uint32_t shard = bucket.offsets[bucket.leaves];
  bucket.factors = Checked(buffers.factors, sizeof(Factors) / sizeof(float));
  bucket.ratios = Checked(buffers.ratios, bucket.leaves);
  bucket.sums = Checked(buffers.sums, 2 * blocks * bucket.leaves);
  bucket.reduced = Checked(buffers.reduced, shard);
  bucket.kept = Checked(buffers.kept, shard);
  bucket.mu = Checked(buffers.mu, shard, bucket.moment);
  bucket.nu = Checked(buffers.nu, shard, bucket.moment);
  bucket.master = Checked(buffers.master, shard);
  platform::Launch(device.hardware(), stream, code.for_any, blocks, platform::kMaxThreads, &bucket);
}

}  // namespace jra
