// One wave's part of a bucket: the same span of every rank's slice of one leaf.
#pragma once

#include "kernels/common/shards.h"
#include "kernels/optimizer/tile_view.h"

namespace jra {

// Each method reads the arguments again, so that they do not occupy registers in between.
class Tile {
 public:
  JRA_DEVICE Tile(const BucketArguments& arguments, uint32_t index) : arguments_(arguments) {
    const BucketArguments& bucket = this->bucket();
    JRA_NO_UNROLL
    for (uint32_t step = kMaxLeaves / 2; step > 0; step /= 2) {
      if (bucket.first_tiles[leaf_ + step] <= index) leaf_ += step;
    }
    start_ = (index - bucket.first_tiles[leaf_]) * kTileElements;
    count_ = Min(Slice(bucket) - start_, kTileElements);
  }

  JRA_DEVICE const BucketArguments& bucket() const { return platform::Reread(arguments_); }
  JRA_DEVICE uint32_t leaf() const { return leaf_; }
  JRA_DEVICE uint32_t count() const { return count_; }  // with the slice's padding
  JRA_DEVICE bool IsDecayed() const { return bucket().decayed[leaf_ / 32] >> leaf_ % 32 & 1; }

  JRA_DEVICE TileView<Home::kLeaf> Gradient(uint32_t rank) const {
    const BucketArguments& bucket = this->bucket();
    return InLeaf(bucket, bucket.gradients[leaf_], bucket.gradient, rank);
  }

  JRA_DEVICE TileView<Home::kLeaf> Parameter(uint32_t rank) const {
    const BucketArguments& bucket = this->bucket();
    return InLeaf(bucket, bucket.parameters[leaf_], bucket.parameter, rank);
  }

  JRA_DEVICE TileView<Home::kShard> InShard(std::byte* shard,
                                            Element element = Element::kFloat32) const {
    return {shard, element, bucket().offsets[leaf_] + start_, count_};
  }

  JRA_DEVICE TileView<Home::kShard> Mu() const { return InShard(bucket().mu, bucket().moment); }
  JRA_DEVICE TileView<Home::kShard> Nu() const { return InShard(bucket().nu, bucket().moment); }

  // Parameters that are not float32 have a master.
  JRA_DEVICE Values Weights() const {
    const BucketArguments& bucket = this->bucket();
    if (bucket.master) return InShard(bucket.master).Read();
    return InLeaf(bucket, bucket.parameters[leaf_], Element::kFloat32, bucket.group.rank).Read();
  }

 private:
  JRA_DEVICE uint32_t Slice(const BucketArguments& bucket) const {
    return bucket.offsets[leaf_ + 1] - bucket.offsets[leaf_];
  }

  JRA_DEVICE TileView<Home::kLeaf> InLeaf(const BucketArguments& bucket, std::byte* buffer,
                                          Element element, uint32_t rank) const {
    const uint32_t size = bucket.sizes[leaf_];
    const uint32_t first = Min(rank * Slice(bucket) + start_, size);
    return {buffer, element, first, Min(count_, size - first)};
  }

  const BucketArguments& arguments_;
  uint32_t leaf_ = 0;
  uint32_t start_;
  uint32_t count_;
};

}  // namespace jra
