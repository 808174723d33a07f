// What the lanes of a wave do together: rows of unknown number and place are copied a wave each.
#pragma once

#include "kernels/common/shards.h"
#include "kernels/routing/arguments.h"

namespace jra {

JRA_DEVICE uint32_t Lane() { return platform::ThreadIndex() % platform::kWaveSize; }

JRA_DEVICE uint32_t WaveIndex() {
  return platform::Uniform(platform::Recompute(platform::ThreadIndex()) / platform::kWaveSize);
}

template <typename Visit>
JRA_DEVICE void ForEachByThread(uint32_t begin, uint32_t end, Visit visit) {
  JRA_NO_UNROLL
  for (uint32_t index = begin + platform::Recompute(platform::ThreadIndex()); index < end;
       index += platform::kMaxThreads) {
    visit(index);
  }
}

// For work beside that of ForEachByWave, which leaves the last waves idle in a small call.
template <typename Visit>
JRA_DEVICE void ForEachByLastThread(uint32_t count, Visit visit) {
  const uint32_t first = platform::kMaxThreads - 1 - platform::Recompute(platform::ThreadIndex());
  JRA_NO_UNROLL
  for (uint32_t index = first; index < count; index += platform::kMaxThreads) visit(index);
}

template <typename Visit>
JRA_DEVICE void ForEachByWave(uint32_t count, Visit visit) {
  JRA_NO_UNROLL
  for (uint32_t index = WaveIndex(); index < count; index += kWaves) visit(index);
}

// Calls `visit(fast, slow)` for each pair. Neighbouring waves differ in the first, which so spreads
// them over the links if it counts peers.
template <typename Visit>
JRA_DEVICE void ForEachByWave(uint32_t fast_count, uint32_t slow_count, Visit visit) {
  uint32_t fast = WaveIndex(), slow = 0;
  JRA_NO_UNROLL
  while (slow < slow_count) {
    if (fast < fast_count) {
      visit(fast, slow);
      fast += kWaves;
    } else {
      fast -= fast_count;
      ++slow;
    }
  }
}

JRA_DEVICE uint32_t FromLane(uint32_t value, uint32_t lane) {
  return platform::BitCast<uint32_t>(platform::FromLane(platform::BitCast<float>(value), lane));
}

// Sums a series of which each call brings the next value for each lane.
class RunningTotal {
 public:
  // The total up to this lane's value, and with it.
  JRA_DEVICE uint32_t Add(uint32_t value) {
    const uint32_t lane = platform::Recompute(Lane());
    JRA_NO_UNROLL
    for (uint32_t distance = 1; distance < platform::kWaveSize; distance *= 2) {
      const uint32_t earlier = FromLane(value, (lane - distance) % platform::kWaveSize);
      value += lane >= distance ? earlier : 0;
    }
    value += total_;
    total_ = FromLane(value, platform::kWaveSize - 1);
    return value;
  }

  JRA_DEVICE uint32_t total() const { return total_; }

 private:
  uint32_t total_ = 0;
};

template <uint32_t kMostBytes, typename Unit, typename ForEachTarget>
JRA_DEVICE void CopyInUnits(const std::byte* source, uint32_t bytes,
                            ForEachTarget for_each_target) {
  constexpr uint32_t kBatch = kMostBytes / kTileWordBytes / platform::kWaveSize;
  constexpr uint32_t kUnit = sizeof(Unit), kStride = platform::kWaveSize * kUnit;
  JRA_NO_UNROLL
  for (uint32_t start = platform::Recompute(Lane()) * kUnit; start < bytes;
       start += kBatch * kStride) {
    Unit units[kBatch];
    JRA_UNROLL
    for (uint32_t i = 0; i < kBatch; ++i) {
      // With a condition, each load would wait for the one before.
      units[i] = platform::LoadData<Unit>(source + Min(start + i * kStride, bytes - kUnit));
    }
    platform::AwaitLoads();  // Otherwise the stores for each target wait for those before.
    for_each_target([&](std::byte* target) JRA_LAMBDA {
      JRA_UNROLL
      for (uint32_t i = 0; i < kBatch; ++i) {
        const uint32_t offset = start + i * kStride;
        if (i == 0 || offset < bytes) platform::StoreData(target + offset, units[i]);
      }
    });
  }
}

// Reads the bytes once. `for_each_target(store)` calls `store` with each address that gets them.
template <uint32_t kMostBytes, typename ForEachTarget>
JRA_DEVICE void CopyTile(const std::byte* source, uint32_t bytes, bool is_aligned,
                         ForEachTarget for_each_target) {
  if constexpr (!platform::kIsGpu) {
    for_each_target([&](std::byte* target) JRA_LAMBDA { __builtin_memcpy(target, source, bytes); });
  } else if (JRA_RARELY(!is_aligned)) {
    CopyInUnits<kMostBytes, uint8_t>(source, bytes, for_each_target);
  } else {
    CopyInUnits<kMostBytes, Word<kTileWordBytes>>(source, bytes, for_each_target);
  }
}

JRA_DEVICE uint32_t LoadNumber(const std::byte* array, uint32_t index) {
  return platform::LoadData<uint32_t>(array + uint64_t{index} * sizeof(uint32_t));
}

JRA_DEVICE void StoreNumber(std::byte* array, uint32_t index, uint32_t number) {
  platform::StoreData(array + uint64_t{index} * sizeof(uint32_t), number);
}

// A block that has failed cannot know which rows were its own, so it fills them all.
JRA_DEVICE void FillRows(const Rows& rows, uint64_t pattern) {
  const uint64_t bytes = uint64_t{rows.count} * rows.row_bytes;
  JRA_NO_UNROLL
  for (uint64_t byte = platform::ThreadIndex(); byte < bytes; byte += platform::kMaxThreads) {
    platform::StoreData(rows.base + byte, static_cast<uint8_t>(pattern >> byte % 8 * 8));
  }
}

}  // namespace jra
