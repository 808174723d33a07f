// An all-reduce, then for each row: add the residual, and scale by the weight over the root of the
// mean square. A block reduces just the rows that it normalises, so no other kernel stands between.
#pragma once

#include "kernels/collective.h"
#include "kernels/columns.h"
#include "protocol/team.h"

namespace jra {

// What a row's result depends on: the sum of its squares, and its largest weighted magnitude.
struct Moments {
  float squares;
  float peak;

  JRA_DEVICE void Add(Moments other) {
    squares += other.squares;
    peak = other.peak > peak ? other.peak : peak;
  }
};

// Every lane gets the total of the first kLanes, added in one order.
template <uint32_t kLanes>
JRA_DEVICE Moments AcrossLanes(Moments moments) {
  const uint32_t lane = platform::ThreadIndex() % platform::kWaveSize;
  JRA_UNROLL
  for (uint32_t distance = kLanes / 2; distance > 0; distance /= 2) {
    moments.Add({platform::FromLane(moments.squares, lane ^ distance),
                 platform::FromLane(moments.peak, lane ^ distance)});
  }
  return moments;
}

template <typename Algorithm, typename Transport, typename Fit>
struct WithRmsNorm {
  using Arguments = NormArguments;
  using Columns = jra::Columns<Fit::kRagged>;
  using Raw = typename Columns::Raw;

  static JRA_DEVICE void Run(const Arguments& arguments) {
    Channels<Fit> channels(arguments.group);
    const Team team(arguments.group, arguments.team_shift);
    // The sum goes where the new residual will be.
    RunChunks<Algorithm, Transport>(channels, Segment{arguments}, arguments, 0,
                                    arguments.shard_words);
    JRA_NO_UNROLL
    for (uint32_t row = 0; row < RowCount(platform::Reread(arguments)); ++row) {
      Loaded last[kInFlight];
      const Moments own = AddResidual(platform::Reread(arguments), row, channels.failed(), last);
      const Moments total = AcrossRow(channels, team, own, row);
      Normalise(platform::Reread(arguments), row, total, last);
    }
    channels.Close();
  }

 private:
  static constexpr uint32_t kInFlight = platform::kIsGpu && !Fit::kRagged ? 2 : 1;
  static constexpr uint32_t kNan = 0x7fc00000;

  struct Loaded {
    Raw sum, residual, weight;
  };
  using Batch = Loaded[kInFlight];

  static JRA_DEVICE uint32_t FirstRow(const Arguments& arguments) {
    return (platform::BlockIndex() >> arguments.team_shift) * arguments.block_rows;
  }

  static JRA_DEVICE uint32_t RowCount(const Arguments& arguments) {
    return Min(arguments.block_rows, arguments.rows - FirstRow(arguments));
  }

  static JRA_DEVICE uint32_t FirstElement(const Arguments& arguments, uint32_t row) {
    return (platform::BlockIndex() * arguments.block_rows + row) * arguments.columns;
  }

  struct Segment {
    const Arguments& arguments;

    JRA_DEVICE auto Input() const { return In(platform::Reread(arguments).segment.base); }
    JRA_DEVICE auto Output() const { return In(platform::Reread(arguments).new_residual); }

    JRA_DEVICE auto In(std::byte* buffer) const {
      const Arguments& fresh = platform::Reread(arguments);
      Shards shards = fresh.segment;
      shards.base = buffer + FirstElement(fresh, 0) * ElementBytes(fresh.element);
      shards.buffer_bytes = RowCount(fresh) * fresh.columns * ElementBytes(fresh.element);
      return ShardAccess<typename Transport::Word, Algorithm::kInput, Fit::kRagged>(shards);
    }
  };

  static JRA_DEVICE Columns RowOf(const Arguments& arguments, std::byte* buffer, Element element,
                                  uint32_t row) {
    return Columns(buffer, element, FirstElement(arguments, row), arguments.columns);
  }

  static JRA_DEVICE Columns Weights(const Arguments& arguments) {
    const uint32_t part = platform::BlockIndex() & ((1 << arguments.team_shift) - 1);
    return Columns(arguments.weight, arguments.weight_element, part * arguments.columns,
                   arguments.columns);
  }

  static JRA_DEVICE uint32_t Steps(const Arguments& arguments) {
    return (arguments.columns + kNormColumns - 1) / kNormColumns;
  }

  // After a fault the sum is NaN, and so every result is.
  static JRA_DEVICE Moments AddResidual(const Arguments& arguments, uint32_t row, bool failed,
                                        Batch& batch) {
    const Columns sums = RowOf(arguments, arguments.new_residual, arguments.element, row);
    const Columns residuals = RowOf(arguments, arguments.residual, arguments.element, row);
    const Columns weights = Weights(arguments);
    Floats squares = {}, peaks = {};
    Batches(
        batch, Steps(arguments),
        [&](uint32_t index, Loaded& loaded)
            JRA_LAMBDA { loaded = {sums.Load(index), residuals.Load(index), weights.Load(index)}; },
        [&](uint32_t index, Loaded& loaded) JRA_LAMBDA {
          Floats values = sums.Widen(loaded.sum);
          const Floats residual = residuals.Widen(loaded.residual);
          JRA_UNROLL
          for (uint32_t i = 0; i < kNormColumns; ++i) {
            values.at[i] =
                failed ? platform::BitCast<float>(uint32_t{kNan}) : values.at[i] + residual.at[i];
          }
          loaded.sum = sums.Narrow(values);
          sums.Store(index, loaded.sum);
          values = sums.Widen(loaded.sum);
          const Floats weight = weights.Widen(loaded.weight);
          JRA_UNROLL
          for (uint32_t i = 0; i < kNormColumns; ++i) {
            squares.at[i] += values.at[i] * values.at[i];
            const float weighted = __builtin_fabsf(values.at[i] * weight.at[i]);
            peaks.at[i] = weighted > peaks.at[i] ? weighted : peaks.at[i];
          }
        });
    Moments moments = {};
    JRA_UNROLL
    for (uint32_t i = 0; i < kNormColumns; ++i) moments.Add({squares.at[i], peaks.at[i]});
    return moments;
  }

  // Every thread gets the total of the `count` values that the block has just written.
  template <uint32_t kMost>
  static JRA_DEVICE Moments Total(const Moments (&values)[kMost], uint32_t count) {
    const uint32_t index = platform::ThreadIndex() % kMost;
    Moments moments = {};
    if (index < count) moments = values[index];
    return AcrossLanes<kMost>(moments);
  }

  static JRA_DEVICE Moments AcrossRow(Channels<Fit>& channels, const Team& team, Moments moments,
                                      uint32_t row) {
    // Two sets, so that a wave may write the next row's while another still reads this one's.
    JRA_SHARED Moments of_waves[2][platform::kMaxThreads / platform::kWaveSize];
    JRA_SHARED Moments of_members[kMaxTeam];
    const uint32_t thread = platform::ThreadIndex();
    moments = AcrossLanes<platform::kWaveSize>(moments);
    if (thread % platform::kWaveSize == 0)
      of_waves[row & 1][thread / platform::kWaveSize] = moments;
    platform::BlockBarrier();
    moments = Total(of_waves[row & 1], platform::ThreadCount() / platform::kWaveSize);
    if (!platform::kIsGpu || team.size() == 1 || channels.failed()) return moments;

    if (thread < team.size()) {
      const platform::FloatPair theirs = team.Swap(channels, {moments.squares, moments.peak});
      of_members[(platform::BlockIndex() ^ thread) & (team.size() - 1)] = {theirs.low, theirs.high};
    }
    if (!channels.Agree()) return {platform::BitCast<float>(uint32_t{kNan}), 0};
    return Total(of_members, team.size());
  }

  // Each thread takes the columns that it had in AddResidual; a single batch is still at hand.
  static JRA_DEVICE void Normalise(const Arguments& arguments, uint32_t row, Moments moments,
                                   Batch& batch) {
    const float mean =
        moments.squares / static_cast<float>(arguments.columns << arguments.team_shift);
    float factor = 1 / __builtin_sqrtf(mean + arguments.epsilon);
    if (ElementBytes(arguments.normed_element) == 1) {
      constexpr float kSmallestPeak = 1e-12f;  // A row of zeros still gets a scale to divide by.
      const float peak = moments.peak * factor;
      const float scale = (peak < kSmallestPeak ? kSmallestPeak : peak) /
                          (arguments.normed_element == Element::kE4m3fn ? 448.0f : 240.0f);
      factor /= scale;
      const bool leads_team = (platform::BlockIndex() & ((1 << arguments.team_shift) - 1)) == 0;
      if (leads_team && platform::ThreadIndex() == 0) {
        platform::StoreData(arguments.scales + (FirstRow(arguments) + row) * sizeof(float), scale);
      }
    }

    const Columns sums = RowOf(arguments, arguments.new_residual, arguments.element, row);
    const Columns normed = RowOf(arguments, arguments.normed, arguments.normed_element, row);
    const Columns weights = Weights(arguments);
    const bool is_held = Steps(arguments) <= kInFlight * platform::ThreadCount();
    Batches(
        batch, Steps(arguments),
        [&](uint32_t index, Loaded& loaded) JRA_LAMBDA {
          if (!is_held) loaded = {sums.Load(index), {}, weights.Load(index)};
        },
        [&](uint32_t index, const Loaded& loaded) JRA_LAMBDA {
          Floats values = sums.Widen(loaded.sum);
          const Floats weight = weights.Widen(loaded.weight);
          JRA_UNROLL
          for (uint32_t i = 0; i < kNormColumns; ++i)
            values.at[i] = values.at[i] * factor * weight.at[i];
          normed.Store(index, normed.Narrow(values));
        });
  }
};

}  // namespace jra
