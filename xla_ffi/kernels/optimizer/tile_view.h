// Reads and writes up to a tile of neighbouring floats as float32, whatever their type in memory.
// The lanes of a wave share the work, and each holds kThreadElements of them.
#pragma once

#include "kernels/common/reduce.h"
#include "kernels/optimizer/arguments.h"

namespace jra {

struct Values {
  float at[kThreadElements];
};

template <typename Visit>
JRA_DEVICE void ForEachValue(Visit visit) {
  JRA_UNROLL
  for (uint32_t i = 0; i < kThreadElements; ++i) visit(i);
}

JRA_DEVICE Values Scaled(Values values, float factor) {
  ForEachValue([&](uint32_t i) JRA_LAMBDA { values.at[i] *= factor; });
  return values;
}

// The bits in memory. Apart from Values, so that several loads can be in flight.
class Packed {
 public:
  static constexpr uint32_t kQuads = kThreadElements / 4;

  static JRA_DEVICE Packed Of(const Values& values, Element element) {
    if (element == Element::kFloat32) return platform::BitCast<Packed>(values);
    return element == Element::kBfloat16 ? Narrow<Bf16Format>(values) : Narrow<F16Format>(values);
  }

  JRA_DEVICE Values As(Element element) const {
    if (element == Element::kFloat32) return platform::BitCast<Values>(*this);
    return element == Element::kBfloat16 ? Widen<Bf16Format>() : Widen<F16Format>();
  }

  uint32_t lanes[kThreadElements];

 private:
  // On a GPU, four elements begin in the same register whatever their size.
  static JRA_DEVICE uint32_t LaneOf(uint32_t pair) {
    return platform::kIsGpu ? pair / 2 * 4 + pair % 2 : pair;
  }

  template <typename Format>
  static JRA_DEVICE Packed Narrow(const Values& values) {
    Packed packed = {};
    JRA_UNROLL
    for (uint32_t pair = 0; pair < kThreadElements / 2; ++pair) {
      packed.lanes[LaneOf(pair)] = Format::Narrow({values.at[2 * pair], values.at[2 * pair + 1]});
    }
    return packed;
  }

  template <typename Format>
  JRA_DEVICE Values Widen() const {
    Values values;
    JRA_UNROLL
    for (uint32_t pair = 0; pair < kThreadElements / 2; ++pair) {
      const platform::FloatPair floats = Format::Widen(lanes[LaneOf(pair)]);
      values.at[2 * pair] = floats.low;
      values.at[2 * pair + 1] = floats.high;
    }
    return values;
  }
};

JRA_DEVICE Values Rounded(const Values& values, Element element) {
  return Packed::Of(values, element).As(element);
}

// Leaves and shards pass through once, and should leave the cache to the banks.
enum class Home { kLeaf, kShard, kBank };

// `count` elements from element `first` of a buffer; past them, loads give zeros. They begin at a
// multiple of four, and only in a leaf can they end elsewhere.
template <Home kHome>
class TileView {
 public:
  JRA_DEVICE TileView(std::byte* buffer, Element element, uint32_t first, uint32_t count)
      : base_(buffer + first * ElementBytes(element)), element_(element), count_(count) {}

  JRA_DEVICE Values Read() const { return Widen(Load()); }
  JRA_DEVICE void Write(const Values& values) const { Store(Packed::Of(values, element_)); }
  JRA_DEVICE Values Widen(const Packed& packed) const { return packed.As(element_); }

  JRA_DEVICE Packed Load() const {
    if constexpr (!platform::kIsGpu) {
      if (IsFull()) return platform::LoadData<Packed>(base_);
    }
    Packed packed = {};
    if constexpr (!platform::kIsGpu) {
      __builtin_memcpy(&packed, base_, count_ * ElementBytes(element_));
    } else if (element_ == Element::kFloat32) {
      LoadQuads<uint32_t>(packed);
    } else {
      LoadQuads<uint16_t>(packed);
    }
    return packed;
  }

  JRA_DEVICE void Store(const Packed& packed) const {
    if constexpr (!platform::kIsGpu) {
      if (IsFull()) return platform::StoreData(base_, packed);
      __builtin_memcpy(base_, &packed, count_ * ElementBytes(element_));
    } else if (element_ == Element::kFloat32) {
      StoreQuads<uint32_t>(packed);
    } else {
      StoreQuads<uint16_t>(packed);
    }
  }

 private:
  static constexpr bool kUnaligned = kHome == Home::kLeaf;

  // A copy of a known size needs no call.
  JRA_DEVICE bool IsFull() const { return count_ * ElementBytes(element_) == sizeof(Packed); }

  template <typename Quad>
  static JRA_DEVICE Quad LoadQuad(const std::byte* address) {
    return kHome == Home::kBank ? platform::LoadData<Quad>(address)
                                : platform::LoadOnce<Quad>(address);
  }

  template <typename Quad>
  static JRA_DEVICE void StoreQuad(std::byte* address, const Quad& quad) {
    kHome == Home::kBank ? platform::StoreData(address, quad) : platform::StoreOnce(address, quad);
  }

  // Calls `visit(quad, index of its first element)`. Neighbouring lanes have neighbouring quads.
  template <typename Visit>
  static JRA_DEVICE void ForEachQuad(Visit visit) {
    const uint32_t lane = platform::Recompute(platform::ThreadIndex()) % platform::kWaveSize;
    JRA_UNROLL
    for (uint32_t quad = 0; quad < Packed::kQuads; ++quad) {
      visit(quad, (quad * platform::kWaveSize + lane) * 4);
    }
  }

  template <typename Bits>
  JRA_DEVICE void LoadQuads(Packed& packed) const {
    using Quad = Word<4 * sizeof(Bits)>;
    const uint32_t whole = count_ & ~3u;
    if (kUnaligned && JRA_RARELY(whole != count_)) {
      Quad last = {};
      JRA_UNROLL
      for (uint32_t i = 0; i < 3; ++i) {
        if (whole + i >= count_) break;
        const uint32_t bits = platform::LoadData<Bits>(base_ + (whole + i) * sizeof(Bits));
        last.lanes[i * sizeof(Bits) / 4] |= bits << i * sizeof(Bits) % 4 * 8;
      }
      ForEachQuad([&](uint32_t quad, uint32_t index) JRA_LAMBDA {
        if (index == whole) Put(packed, quad, last);
      });
    }
    ForEachQuad([&](uint32_t quad, uint32_t index) JRA_LAMBDA {
      if (index < whole) Put(packed, quad, LoadQuad<Quad>(base_ + index * sizeof(Bits)));
    });
  }

  template <typename Bits>
  JRA_DEVICE void StoreQuads(const Packed& packed) const {
    using Quad = Word<4 * sizeof(Bits)>;
    const uint32_t whole = count_ & ~3u;
    ForEachQuad([&](uint32_t quad, uint32_t index) JRA_LAMBDA {
      if (index < whole) StoreQuad(base_ + index * sizeof(Bits), Get<Quad>(packed, quad));
    });
    if (kUnaligned && JRA_RARELY(whole != count_)) {
      ForEachQuad([&](uint32_t quad, uint32_t index) JRA_LAMBDA {
        JRA_UNROLL
        for (uint32_t i = 0; i < 3; ++i) {
          if (index != whole || whole + i >= count_) break;
          const uint32_t lane = packed.lanes[4 * quad + i * sizeof(Bits) / 4];
          platform::StoreData(base_ + (index + i) * sizeof(Bits),
                              static_cast<Bits>(lane >> i * sizeof(Bits) % 4 * 8));
        }
      });
    }
  }

  template <typename Quad>
  static JRA_DEVICE void Put(Packed& packed, uint32_t quad, const Quad& bits) {
    JRA_UNROLL
    for (uint32_t i = 0; i < Quad::kLanes; ++i) packed.lanes[4 * quad + i] = bits.lanes[i];
  }

  template <typename Quad>
  static JRA_DEVICE Quad Get(const Packed& packed, uint32_t quad) {
    Quad bits;
    JRA_UNROLL
    for (uint32_t i = 0; i < Quad::kLanes; ++i) bits.lanes[i] = packed.lanes[4 * quad + i];
    return bits;
  }

  std::byte* base_;
  Element element_;
  uint32_t count_;
};

}  // namespace jra
