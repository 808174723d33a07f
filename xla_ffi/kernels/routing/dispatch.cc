// Sends each token once to every rank that has one of its experts, which copies it to its rows.
//
// A choice's row is the first for its expert and its rank, plus the number of that rank's earlier
// choices of the expert. The sender notes that number, and in a block's first round how often it
// chooses each expert in all. So the order depends on no timing, and no block waits for another.
#include "kernels/catalogue.h"
#include "kernels/routing/batch.h"

namespace jra {

class Dispatch {
 public:
  using Arguments = DispatchArguments;

  static JRA_DEVICE void Run(const Arguments& arguments) {
    JRA_SHARED Shared shared;
    Channels<AnyCall> channels(arguments.group);
    Dispatch dispatch(arguments, channels, shared);
    dispatch.Exchange();
    if (JRA_RARELY(!channels.Close())) dispatch.Poison();
  }

 private:
  static_assert(kFirstOtherNote + kMaxExperts / 2 <= kMaxNotes);

  struct Shared {
    // By expert: how often this rank chooses it, in all and before the batch.
    uint32_t totals[kMaxExperts];
    uint32_t earlier[kMaxExperts];
    // By rank, and then by expert of this one: its total, and later its first row.
    uint32_t starts[kMaxExperts];
    alignas(16) uint32_t wave_rows[kWaves];  // of the experts that each wave looks at
    // By rank, for each choice of its batch: the expert; the number noted, and later the row.
    alignas(16) uint32_t experts[kMaxRanks][kMaxChoices];
    uint32_t places[kMaxRanks][kMaxChoices];
  };

  JRA_DEVICE Dispatch(const Arguments& arguments, Channels<AnyCall>& channels, Shared& shared)
      : arguments_(arguments), channels_(channels), shared_(shared) {}

  JRA_DEVICE const Arguments& arguments() const { return platform::Reread(arguments_); }
  JRA_DEVICE Batch batch() const {
    return {arguments().schedule, platform::RecomputeUniform(round_)};
  }
  JRA_DEVICE bool IsFirstRound() const { return round_ == platform::BlockIndex(); }

  JRA_DEVICE void Exchange() {
    ForEachByThread(0, arguments().experts, [&](uint32_t expert) JRA_LAMBDA {
      shared_.totals[expert] = shared_.earlier[expert] = 0;
    });
    platform::BlockBarrier();
    JRA_NO_UNROLL
    do {
      Count();
      if (!channels_.Agree()) return;  // Only now does it wait for the loads of the epochs.
      SendTokens();
      SendNotes();
      if (!Bulk::AwaitPeers(channels_)) return;
      ReceiveNotes();
      platform::BlockBarrier();
      if (IsFirstRound()) FindStarts();
      FindPlaces();
      platform::BlockBarrier();
      ReceiveTokens();
      counted_ = batch().first_choice;
      round_ += arguments().schedule.blocks;
    } while (channels_.EndRound() && round_ < arguments().schedule.rounds);
  }

  JRA_DEVICE void Count() const {
    const Arguments& given = arguments();
    const Batch batch = this->batch();
    const uint32_t end = IsFirstRound() ? given.schedule.tokens * given.schedule.choices.value
                                        : batch.first_choice + batch.choices;
    ForEachByThread(counted_, end, [&](uint32_t choice) JRA_LAMBDA {
      const uint32_t expert = LoadNumber(given.expert_ids, choice);
      const uint32_t index = choice - batch.first_choice;
      if (index < batch.choices) shared_.experts[given.group.rank][index] = expert;
      if (expert >= given.experts) return;
      if (IsFirstRound()) platform::AddShared(&shared_.totals[expert], 1);
      if (choice < batch.first_choice) platform::AddShared(&shared_.earlier[expert], 1);
    });
  }

  struct Part {
    const Cargo& cargo;
    uint32_t offset;  // in a row
    uint32_t bytes;
  };

  JRA_DEVICE Part part() const {
    const Arguments& given = arguments();
    const uint32_t index = batch().part;
    const Cargo& cargo = given.cargo[index >= given.cargo[1].first_part];
    const uint32_t offset = (index - cargo.first_part) * kPartBytes;
    return {cargo, offset, Min(cargo.input.row_bytes - offset, kPartBytes)};
  }

  JRA_DEVICE const std::byte* OwnToken(const Part& part, uint32_t token) const {
    return part.cargo.input.At(batch().first_token + token) + part.offset;
  }

  JRA_DEVICE void SendTokens() const {
    ForEachByWave(batch().tokens, [&](uint32_t token) JRA_LAMBDA {
      const Arguments& given = arguments();
      uint32_t ranks = 0;
      ForEachChoice(given.schedule, token, [&](uint32_t choice) JRA_LAMBDA {
        const uint32_t expert = shared_.experts[given.group.rank][choice];
        ranks |= expert < given.experts ? 1u << given.rank_experts.Into(expert) : 0;
      });
      ranks = platform::Uniform(ranks) & ~(1u << given.group.rank);
      if (ranks == 0) return;
      const Part part = this->part();
      const uint32_t offset = token * given.schedule.stride;
      CopyTile<kPartBytes>(
          OwnToken(part, token), part.bytes, part.cargo.is_aligned, [&](auto store) JRA_LAMBDA {
            JRA_NO_UNROLL
            for (uint32_t rank = 0; ranks >> rank; ++rank) {
              if (ranks >> rank & 1)
                store(Parcels(channels_).To(PeerOf(arguments().group, rank)) + offset);
            }
          });
    });
  }

  // How many of the first `count` of `experts` are `expert`.
  static JRA_DEVICE uint32_t Occurrences(const uint32_t* experts, uint32_t count, uint32_t expert) {
    constexpr uint32_t kAtOnce = 8;
    uint32_t found = 0;
    JRA_NO_UNROLL
    for (uint32_t start = 0; start < count; start += kAtOnce) {
      JRA_UNROLL
      for (uint32_t i = 0; i < kAtOnce; ++i) {
        found += (experts[start + i] == expert) & (start + i < count);
      }
    }
    return found;
  }

  JRA_DEVICE void SendNotes() const {
    ForEachByLastThread(batch().choices, [&](uint32_t choice) JRA_LAMBDA {
      const Arguments& given = arguments();
      const uint32_t* experts = shared_.experts[given.group.rank];
      const uint32_t expert = experts[choice];
      const uint32_t number =
          shared_.earlier[Min(expert, given.experts - 1)] + Occurrences(experts, choice, expert);
      shared_.places[given.group.rank][choice] = number;
      JRA_NO_UNROLL
      for (uint32_t peer = 0; peer + 1 < given.group.size; ++peer) {
        Parcels(channels_).SendNote(peer, choice, {expert, number});
      }
    });
    ForEachByLastThread(IsFirstRound() ? arguments().experts : 0, [&](uint32_t expert) JRA_LAMBDA {
      const Arguments& given = arguments();
      const uint32_t rank = given.rank_experts.Into(expert), total = shared_.totals[expert];
      if (rank == given.group.rank) {
        shared_.starts[expert] = total;
      } else {
        const uint32_t index = kFirstOtherNote + expert - rank * given.rank_experts.value;
        Parcels(channels_).SendNote(PeerOf(given.group, rank), index, {total, 0});
      }
    });
  }

  JRA_DEVICE void ReceiveNotes() const {
    const uint32_t choices = batch().choices, rank_experts = arguments().rank_experts.value;
    const uint32_t end = IsFirstRound() ? kFirstOtherNote + rank_experts : choices;
    ForEachByThread(0, end, [&](uint32_t index) JRA_LAMBDA {
      if (index < choices) {
        Parcels(channels_).ForEachNote(index, [&](uint32_t rank, Note note) JRA_LAMBDA {
          shared_.experts[rank][index] = note.first;
          shared_.places[rank][index] = note.second;
        });
      } else if (index >= kFirstOtherNote) {
        Parcels(channels_).ForEachNote(index, [&](uint32_t rank, Note note) JRA_LAMBDA {
          shared_.starts[rank * rank_experts + index - kFirstOtherNote] = note.first;
        });
      }
    });
  }

  // For the whole block. Adds each thread's `size` to `rows`, and returns the total up to its own.
  JRA_DEVICE uint32_t AddRows(uint32_t size, uint32_t& rows) const {
    RunningTotal in_wave;
    uint32_t end = rows + in_wave.Add(size);
    if (platform::Recompute(Lane()) == 0) shared_.wave_rows[WaveIndex()] = in_wave.total();
    platform::BlockBarrier();
    const uint32_t own = WaveIndex();
    JRA_UNROLL
    for (uint32_t wave = 0; wave < kWaves; ++wave) {
      end += wave < own ? shared_.wave_rows[wave] : 0;
      rows += shared_.wave_rows[wave];
    }
    return end;
  }

  // A thread for each expert.
  JRA_DEVICE void FindStarts() const {
    uint32_t rows = 0;
    JRA_NO_UNROLL
    for (uint32_t first = 0; first < arguments().rank_experts.value;
         first += platform::kMaxThreads) {
      const Arguments& given = arguments();
      const uint32_t expert = first + platform::Recompute(platform::ThreadIndex());
      const uint32_t stride = given.rank_experts.value, past = expert < stride ? given.experts : 0;
      uint32_t size = 0;
      JRA_NO_UNROLL
      for (uint32_t index = expert; index < past; index += stride) size += shared_.starts[index];
      const uint32_t end = AddRows(size, rows), capacity = given.cargo[0].output.count;
      if (expert < stride && platform::BlockIndex() == 0) {
        StoreNumber(given.group_sizes, expert, Min(end, capacity) - Min(end - size, capacity));
      }
      uint32_t start = end - size;
      JRA_NO_UNROLL
      for (uint32_t index = expert; index < past; index += stride) {
        const uint32_t total = shared_.starts[index];
        shared_.starts[index] = start;
        start += total;
      }
      platform::BlockBarrier();
    }
    if (platform::BlockIndex() == 0 && platform::Recompute(platform::ThreadIndex()) == 0) {
      const Arguments& given = arguments();
      StoreNumber(given.dropped, 0, rows - Min(rows, given.cargo[0].output.count));
    }
  }

  JRA_DEVICE void FindPlaces() const {
    ForEachByThread(0, arguments().group.size * kMaxChoices, [&](uint32_t index) JRA_LAMBDA {
      const Arguments& given = arguments();
      const Batch batch = this->batch();
      const uint32_t rank = index / kMaxChoices, choice = index % kMaxChoices;
      if (choice >= batch.choices) return;
      const uint32_t own = given.rank_experts.value;
      const uint32_t expert = shared_.experts[rank][choice] - given.group.rank * own;
      uint32_t& place = shared_.places[rank][choice];
      place = expert < own ? shared_.starts[rank * own + expert] + place : kElsewhere;
      if (batch.part == 0) StoreNumber(given.places.At(rank), batch.first_choice + choice, place);
    });
  }

  JRA_DEVICE void ReceiveTokens() const {
    const auto receive = [&](uint32_t rank, uint32_t token) JRA_LAMBDA {
      const auto copy = [&](Found found) JRA_LAMBDA {
        const Arguments& given = arguments();
        const Part part = this->part();
        const std::byte* source = rank == given.group.rank
                                      ? OwnToken(part, token)
                                      : Parcels(channels_).From(PeerOf(given.group, rank)) +
                                            token * given.schedule.stride;
        CopyTile<kPartBytes>(source, part.bytes, part.cargo.is_aligned, [&](auto store) JRA_LAMBDA {
          JRA_NO_UNROLL
          for (Found left = found; !left.empty();) {
            const uint32_t row = platform::Uniform(shared_.places[rank][left.Take()]);
            store(part.cargo.output.At(row) + part.offset);
          }
        });
      };
      const Arguments& given = arguments();
      FindRows(given.schedule, shared_.places[rank], given.cargo[0].output, token, token + 1, copy);
    };
    ForEachByWave(arguments().group.size, batch().tokens, receive);
  }

  // The sizes become 0, since a product would read past its operand with the largest integer.
  JRA_DEVICE void Poison() const {
    const Arguments& given = arguments();
    FillRows(given.cargo[0].output, given.poison);
    FillRows(given.places, ~uint64_t{0});
    FillRows({given.group_sizes, given.rank_experts.value, sizeof(uint32_t)}, 0);
    if (platform::ThreadIndex() == 0) StoreNumber(given.dropped, 0, 0x7fffffff);
  }

  const Arguments& arguments_;
  Channels<AnyCall>& channels_;
  Shared& shared_;
  uint32_t round_ = platform::BlockIndex();
  uint32_t counted_ = 0;  // the choices that `earlier` has
};

Code DispatchCode() { return {platform::Entry<Dispatch>()}; }

}  // namespace jra
