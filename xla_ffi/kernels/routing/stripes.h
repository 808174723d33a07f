// A stripe is the kStripeColumns columns of a row that one thread of combine loads at once.
#pragma once

#include "kernels/common/columns.h"
#include "kernels/routing/waves.h"

namespace jra {

// A stripe in float32, as words of kThreadColumns.
struct Stripe {
  static constexpr uint32_t kWords = kStripeColumns / kThreadColumns;
  Floats words[kWords];

  JRA_DEVICE float& operator[](uint32_t column) {
    return words[column / kThreadColumns].at[column % kThreadColumns];
  }

  JRA_DEVICE void operator+=(Stripe other) {
    JRA_UNROLL
    for (uint32_t column = 0; column < kStripeColumns; ++column) (*this)[column] += other[column];
  }
};

// A stripe of the input as it lies in memory, so that several loads can be in flight. Both kinds of
// FP8 count as kFloat8E4m3fn.
template <Element kElement>
class RawStripe {
 public:
  static constexpr uint32_t kBytes = kStripeColumns * ElementBytes(kElement);

  JRA_DEVICE void Load(const CombineArguments& given, uint32_t row, uint32_t stripe) {
    JRA_UNROLL
    for (uint32_t piece = 0; piece < kBytes / Piece::kBytes; ++piece) {
      pieces_[piece] = platform::LoadOnce<Piece>(given.input.At(row) +
                                                 (stripe * kBytes + piece * Piece::kBytes));
    }
    if constexpr (kElement == Element::kFloat8E4m3fn) {
      scale_ = LoadNumber(given.scales.At(row), given.scale_stripes.Into(stripe));
    }
  }

  JRA_DEVICE Stripe Weighted(const CombineArguments& given, float weight) const {
    Stripe values;
    JRA_UNROLL
    for (uint32_t lane = 0; lane < kBytes / 4; ++lane) {
      const uint32_t bits = pieces_[lane / Piece::kLanes].lanes[lane % Piece::kLanes];
      if constexpr (kElement == Element::kFloat32) {
        values[lane] = platform::BitCast<float>(bits);
      } else if constexpr (kElement == Element::kFloat8E4m3fn) {
        const bool fnuz = given.input_element == Element::kFloat8E4m3fnuz;
        JRA_UNROLL
        for (uint32_t byte = 0; byte < 4; ++byte) {
          values[4 * lane + byte] =
              WidenE4m3(bits >> 8 * byte & 0xff, fnuz) * platform::BitCast<float>(scale_);
        }
      } else {
        const platform::FloatPair pair =
            kElement == Element::kBfloat16 ? Bf16Format::Widen(bits) : F16Format::Widen(bits);
        values[2 * lane] = pair.low;
        values[2 * lane + 1] = pair.high;
      }
    }
    JRA_UNROLL
    for (uint32_t column = 0; column < kStripeColumns; ++column) {
      values[column] = platform::RoundedProduct(values[column], weight);
    }
    return values;
  }

 private:
  using Piece = Word<(kBytes < platform::kBulkWordBytes ? kBytes : platform::kBulkWordBytes)>;

  Piece pieces_[kBytes / Piece::kBytes];
  uint32_t scale_;
};

// Calls `visit` with a RawStripe for that element.
template <typename Visit>
JRA_DEVICE void WithRawStripe(Element element, Visit visit) {
  if (element == Element::kBfloat16) return visit(RawStripe<Element::kBfloat16>());
  if (element == Element::kFloat16) return visit(RawStripe<Element::kFloat16>());
  if (element == Element::kFloat32) return visit(RawStripe<Element::kFloat32>());
  visit(RawStripe<Element::kFloat8E4m3fn>());
}

}  // namespace jra
