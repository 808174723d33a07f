// The arithmetic of Adam and LAMB. jax_rocm_ar/_src/optim/on_lax.py says the same in jax.lax.
//
// Apply(tile, values, sums) finds the reduced gradient in `values` if it takes one, and leaves the
// new weights there if it yields them.
#include "kernels/optimizer/bucket_pass.h"

namespace jra {

JRA_DEVICE RateFactors RatesOf(const Tile& tile) {
  auto rates = LoadFactors<RateFactors>(tile.bucket(), offsetof(Factors, rates));
  if (!tile.IsDecayed()) rates.penalty = rates.decay = 0;
  return rates;
}

// A rate of 0 must add nothing to an infinite weight either, and 0 * inf is NaN.
JRA_DEVICE float Decay(float rate, float weight) { return rate * (rate != 0 ? weight : 0); }

// What a tile's update starts from. All loads start before the first is looked at.
struct TileState {
  Values mu, nu, weights;

  JRA_DEVICE explicit TileState(const Tile& tile) {
    const Packed first = tile.Mu().Load(), second = tile.Nu().Load();
    weights = tile.Weights();
    mu = tile.Mu().Widen(first);
    nu = tile.Nu().Widen(second);
  }

  JRA_DEVICE void AdvanceMoments(const Tile& tile, const Values& gradient) {
    const auto by = LoadFactors<MomentFactors>(tile.bucket(), offsetof(Factors, moments));
    const float penalty = RatesOf(tile).penalty;
    ForEachValue([&](uint32_t i) JRA_LAMBDA {
      const float value = gradient.at[i] + Decay(penalty, weights.at[i]);
      mu.at[i] = by.one_minus_b1 * value + by.b1 * mu.at[i];
      nu.at[i] = by.one_minus_b2 * (value * value) + by.b2 * nu.at[i];
    });
    tile.Mu().Write(mu);
    tile.Nu().Write(nu);
  }

  JRA_DEVICE Values Direction(const Tile& tile) const {
    const auto by = LoadFactors<DirectionFactors>(tile.bucket(), offsetof(Factors, direction));
    const float decay = RatesOf(tile).decay;
    Values direction;
    ForEachValue([&](uint32_t i) JRA_LAMBDA {
      const float root = __builtin_sqrtf(nu.at[i] * by.nu_correction + by.eps_root);
      direction.at[i] = mu.at[i] * by.mu_correction / (root + by.eps) + Decay(decay, weights.at[i]);
    });
    return direction;
  }

  JRA_DEVICE Values Moved(const Tile& tile, float ratio) const {
    const float rate = RatesOf(tile).learning * ratio;
    Values moved = Direction(tile);
    ForEachValue([&](uint32_t i) JRA_LAMBDA { moved.at[i] = weights.at[i] - rate * moved.at[i]; });
    return moved;
  }
};

// The squares of this rank's whole gradient: as it is, and on all ranks as it would travel.
struct Inspect : Work {
  static constexpr bool kSums = true, kOwnFirstSum = true;

  static JRA_DEVICE void Apply(const Tile& tile, Values&, LeafSums& sums) {
    const float factor = FlowOf(tile.bucket()).after;
    float own = 0, sent = 0;
    JRA_NO_UNROLL
    for (uint32_t rank = 0; rank < tile.bucket().group.size; ++rank) {
      const Values values = tile.Gradient(rank).Read();
      own += SumOfSquares(Scaled(values, factor));
      sent += SumOfSquares(Scaled(Rounded(values, tile.bucket().gradient_wire), factor));
    }
    sums.Add(tile.leaf(), own, sent);
  }
};

// The squares of the reduced gradient, which may be kept, or added to what was kept before.
struct Collect : Work {
  static constexpr bool kTakesGradient = true, kSums = true;

  static JRA_DEVICE void Apply(const Tile& tile, Values& values, LeafSums& sums) {
    if (tile.bucket().kept) {
      const auto kept = tile.InShard(tile.bucket().kept);
      if (platform::Uniform(FlowOf(tile.bucket()).adds != 0)) {
        const Values earlier = kept.Read();
        ForEachValue([&](uint32_t i) JRA_LAMBDA { values.at[i] += earlier.at[i]; });
      }
      kept.Write(values);
    }
    sums.Add(tile.leaf(), SumOfSquares(values), 0);
  }
};

struct Adam : Work {
  static constexpr bool kTakesGradient = true, kWritesMoments = true;
  static constexpr bool kWritesMaster = true, kYieldsWeights = true;

  static JRA_DEVICE void Apply(const Tile& tile, Values& values, LeafSums&) {
    TileState state(tile);
    state.AdvanceMoments(tile, values);
    values = state.Moved(tile, 1);
  }
};

// The moments, and the squares of the weights and of their direction.
struct LambMoments : Work {
  static constexpr bool kTakesGradient = true, kWritesMoments = true, kSums = true;

  static JRA_DEVICE void Apply(const Tile& tile, Values& values, LeafSums& sums) {
    TileState state(tile);
    state.AdvanceMoments(tile, values);
    // As LambWeights will find them.
    state.mu = Rounded(state.mu, tile.bucket().moment);
    state.nu = Rounded(state.nu, tile.bucket().moment);
    sums.Add(tile.leaf(), SumOfSquares(state.weights), SumOfSquares(state.Direction(tile)));
  }
};

// Works the direction out again, so that no memory has to hold it.
struct LambWeights : Work {
  static constexpr bool kWritesMaster = true, kYieldsWeights = true;

  static JRA_DEVICE void Apply(const Tile& tile, Values& values, LeafSums&) {
    const auto ratio =
        platform::LoadData<float>(tile.bucket().ratios + tile.leaf() * sizeof(float));
    values = TileState(tile).Moved(tile, ratio);
  }
};

struct GatherWeights : Work {
  static constexpr bool kYieldsWeights = true;

  static JRA_DEVICE void Apply(const Tile& tile, Values& values, LeafSums&) {
    values = tile.InShard(tile.bucket().master).Read();
  }
};

Code InspectCode() { return {platform::Entry<BucketPass<Inspect>>()}; }
Code CollectCode() { return {platform::Entry<BucketPass<Collect>>()}; }
Code AdamCode() { return {platform::Entry<BucketPass<Adam>>()}; }
Code LambMomentsCode() { return {platform::Entry<BucketPass<LambMoments>>()}; }
Code LambWeightsCode() { return {platform::Entry<BucketPass<LambWeights>>()}; }
Code GatherWeightsCode() { return {platform::Entry<BucketPass<GatherWeights>>()}; }

}  // namespace jra
