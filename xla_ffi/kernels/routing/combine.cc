// Each rank weights and sums the rows that it has for a token, and sends that sum home in float32.
// There the ranks' sums are added in rank order, and rounded.
//
// A round's weights are notes of the round before, so a block opens with a packet round for the
// first. A further note for each token says whether the parcel has a sum for it.
#include "kernels/catalogue.h"
#include "kernels/routing/batch.h"
#include "kernels/routing/stripes.h"

namespace jra {

class Combine {
 public:
  using Arguments = CombineArguments;

  static JRA_DEVICE void Run(const Arguments& arguments) {
    JRA_SHARED Shared shared;
    Channels<AnyCall> channels(arguments.group);
    Combine(arguments, channels, shared).Exchange();
    if (JRA_RARELY(!channels.Close())) {
      const Arguments& cold = platform::Reread(arguments);
      FillRows(cold.output, cold.poison);
    }
  }

 private:
  using Sums = Bulk::Word;
  static constexpr uint32_t kPartStripes = kPartBytes / sizeof(Stripe);
  static constexpr uint32_t kStripesInFlight =
      platform::kIsGpu ? kPartStripes / platform::kWaveSize : 4;
  static constexpr uint32_t kNoToken = 0xffffffff;

  struct Shared {
    // By rank, for each choice of its batch.
    float weights[kMaxRanks][kMaxChoices];
    uint32_t places[kMaxRanks][kMaxChoices];
    uint32_t senders[kMaxChoices];  // by token of this rank's batch: a bit for each rank
    alignas(16) Floats own_sums[kSumsBytes / Sums::kBytes];  // the parcel to itself
  };

  JRA_DEVICE Combine(const Arguments& arguments, Channels<AnyCall>& channels, Shared& shared)
      : arguments_(arguments), channels_(channels), shared_(shared) {}

  JRA_DEVICE const Arguments& arguments() const { return platform::Reread(arguments_); }
  JRA_DEVICE Batch batch() const {
    return {arguments().schedule, platform::RecomputeUniform(round_)};
  }
  JRA_DEVICE uint32_t FirstStripe() const { return batch().part * kPartStripes; }
  JRA_DEVICE uint32_t Stripes() const {
    return Min(arguments().stripes - FirstStripe(), kPartStripes);
  }

  // In a parcel, neighbouring lanes have neighbouring words.
  JRA_DEVICE uint32_t WordOf(uint32_t token, uint32_t stripe, uint32_t word) const {
    return token * (arguments().schedule.stride / Sums::kBytes) + word * Stripes() + stripe;
  }

  JRA_DEVICE void Exchange() {
    SendWeights(round_);
    Packets::AwaitPeers(channels_);
    JRA_NO_UNROLL
    while (true) {
      const bool has_more = round_ < arguments().schedule.rounds;
      if (has_more) ReceiveWeights();
      if (!channels_.EndRound() || !has_more) return;
      SendSums();
      SendSenders();
      SendWeights(round_ + arguments().schedule.blocks);
      if (!Bulk::AwaitPeers(channels_)) return;
      ReceiveSenders();
      platform::BlockBarrier();
      AddSums();
      platform::BlockBarrier();
      round_ += arguments().schedule.blocks;
    }
  }

  JRA_DEVICE void SendWeights(uint32_t round) const {
    if (round >= arguments().schedule.rounds) return;
    const Batch batch(arguments().schedule, round);
    ForEachByThread(0, batch.choices, [&](uint32_t choice) JRA_LAMBDA {
      const Packets::Word weight = {LoadNumber(arguments().weights, batch.first_choice + choice)};
      Round<Packets, AnyCall>(channels_).Send(AllPeers{}, choice,
                                              [&](uint32_t) JRA_LAMBDA { return weight; });
    });
  }

  JRA_DEVICE void ReceiveWeights() const {
    ForEachByThread(0, batch().choices, [&](uint32_t choice) JRA_LAMBDA {
      const uint32_t index = batch().first_choice + choice;
      const uint32_t own = LoadNumber(arguments().weights, index);
      uint32_t places[kMaxRanks];
      JRA_UNROLL
      for (uint32_t rank = 0; rank < kMaxRanks; ++rank) {
        const Arguments& given = arguments();
        places[rank] = LoadNumber(given.places.At(Min(rank, given.group.size - 1)), index);
      }
      Packets::Word words[kMaxPeers];
      Round<Packets, AnyCall>(channels_).Receive(AllPeers{}, choice, words);
      const Group& group = channels_.group();
      JRA_UNROLL
      for (uint32_t rank = 0; rank < kMaxRanks; ++rank) shared_.places[rank][choice] = places[rank];
      shared_.weights[group.rank][choice] = platform::BitCast<float>(own);
      ForEachPeer<AnyCall>(group, AllPeers{}, [&](uint32_t peer) JRA_LAMBDA {
        shared_.weights[RankOf(group, peer)][choice] =
            platform::BitCast<float>(words[peer].lanes[0]);
      });
    });
  }

  // For a whole wave. Calls `use(token, sums)` for each of `rank`'s tokens [first, end) that has
  // rows here. The sums are of `stripe` in this round's part, and the same lane's next ones; those
  // past the end repeat the last. The loads in flight may belong to several tokens.
  template <typename Raw, typename Use>
  JRA_DEVICE void SumRows(uint32_t rank, uint32_t first, uint32_t end, uint32_t stripe,
                          Use use) const {
    constexpr uint32_t kRows = !platform::kIsGpu ? 1 : Raw::kBytes == sizeof(Stripe) ? 2 : 4;
    Stripe sums[kStripesInFlight] = {};
    uint32_t token = kNoToken;
    const auto add = [&](uint32_t choice, const Raw(&raws)[kStripesInFlight]) JRA_LAMBDA {
      const uint32_t next = arguments().schedule.choices.Into(choice);
      if (token != next && token != kNoToken) {
        use(token, sums);
        JRA_UNROLL
        for (Stripe& sum : sums) sum = {};
      }
      token = next;
      const float weight = shared_.weights[rank][choice];
      JRA_UNROLL
      for (uint32_t i = 0; i < kStripesInFlight; ++i)
        sums[i] += raws[i].Weighted(arguments(), weight);
    };
    const auto add_some = [&](Found& found) JRA_LAMBDA {
      Raw raws[kRows][kStripesInFlight];
      Found loaded = found;
      uint32_t choice = 0;
      JRA_UNROLL
      for (auto& row : raws) {
        // With a condition, each load would wait for the one before. So the last row repeats.
        if (!loaded.empty()) choice = loaded.Take();
        const Arguments& given = arguments();
        JRA_UNROLL
        for (uint32_t i = 0; i < kStripesInFlight; ++i) {
          row[i].Load(given, shared_.places[rank][choice],
                      Min(FirstStripe() + stripe + i * platform::kWaveSize, given.stripes - 1));
        }
      }
      platform::StartLoads();
      JRA_UNROLL
      for (const auto& row : raws) {
        if (!found.empty()) add(found.Take(), row);
      }
    };
    FindRows(arguments().schedule, shared_.places[rank], arguments().input, first, end,
             [&](Found found) JRA_LAMBDA {
               JRA_NO_UNROLL
               while (!found.empty()) add_some(found);
             });
    if (token != kNoToken) use(token, sums);
  }

  template <typename Raw>
  JRA_DEVICE void SendSums(uint32_t rank, uint32_t share) const {
    const bool is_own = rank == channels_.group().rank;
    std::byte* const parcel = Parcels(channels_).To(is_own ? 0 : PeerOf(channels_.group(), rank));
    const uint32_t count = arguments().wave_tokens.value;
    const uint32_t first = share * count, end = Min(first + count, batch().tokens);
    JRA_NO_UNROLL
    for (uint32_t start = 0; start < Stripes(); start += kStripesInFlight * platform::kWaveSize) {
      const auto send = [&](uint32_t token, const auto& sums) JRA_LAMBDA {
        JRA_UNROLL
        for (uint32_t i = 0; i < kStripesInFlight; ++i) {
          const uint32_t stripe = start + Lane() + i * platform::kWaveSize;
          JRA_UNROLL
          for (uint32_t word = 0; word < Stripe::kWords && stripe < Stripes(); ++word) {
            const uint32_t index = WordOf(token, stripe, word);
            if (is_own) {
              shared_.own_sums[index] = sums[i].words[word];
            } else {
              platform::StoreData(parcel + index * Sums::kBytes, sums[i].words[word]);
            }
          }
        }
      };
      SumRows<Raw>(rank, first, end, start + Lane(), send);
    }
  }

  JRA_DEVICE void SendSums() const {
    const uint32_t shares = arguments().wave_tokens.Into(batch().tokens - 1) + 1;
    ForEachByWave(arguments().group.size, shares, [&](uint32_t rank, uint32_t share) JRA_LAMBDA {
      WithRawStripe(arguments().input_element,
                    [&](auto raw) JRA_LAMBDA { SendSums<decltype(raw)>(rank, share); });
    });
  }

  JRA_DEVICE void SendSenders() const {
    ForEachByLastThread(batch().tokens * kMaxRanks, [&](uint32_t index) JRA_LAMBDA {
      const Arguments& given = arguments();
      const uint32_t rank = index % kMaxRanks, token = index / kMaxRanks;
      if (rank >= given.group.size) return;
      uint32_t has_rows = false;
      ForEachChoice(given.schedule, token, [&](uint32_t choice) JRA_LAMBDA {
        has_rows |= shared_.places[rank][choice] < given.input.count;
      });
      if (rank == given.group.rank) {
        shared_.senders[token] = has_rows << rank;
      } else {
        Parcels(channels_).SendNote(PeerOf(given.group, rank), kFirstOtherNote + token,
                                    {has_rows, 0});
      }
    });
  }

  JRA_DEVICE void ReceiveSenders() const {
    ForEachByThread(0, batch().tokens, [&](uint32_t token) JRA_LAMBDA {
      uint32_t senders = shared_.senders[token];
      Parcels(channels_).ForEachNote(kFirstOtherNote + token,
                                     [&](uint32_t rank, Note note)
                                         JRA_LAMBDA { senders |= note.first << rank; });
      shared_.senders[token] = senders;
    });
  }

  // A rank that has no rows counts as +0, which changes no sum that began from +0.
  JRA_DEVICE Stripe Total(uint32_t token, uint32_t stripe) const {
    const Group& group = channels_.group();
    const uint32_t senders = platform::Uniform(shared_.senders[token]);
    Stripe sums[kMaxPeers] = {}, own = {}, total = {};
    ForEachPeer<AnyCall>(group, AllPeers{}, [&](uint32_t peer) JRA_LAMBDA {
      if (!(senders >> RankOf(group, peer) & 1)) return;
      JRA_UNROLL
      for (uint32_t word = 0; word < Stripe::kWords; ++word) {
        sums[peer].words[word] = platform::LoadData<Floats>(
            Bulk::From(group, peer, channels_.epoch(peer), WordOf(token, stripe, word)));
      }
    });
    JRA_UNROLL
    for (uint32_t word = 0; word < Stripe::kWords && senders >> group.rank & 1; ++word) {
      own.words[word] = shared_.own_sums[WordOf(token, stripe, word)];
    }
    if (group.rank == 0) total = own;
    ForEachPeer<AnyCall>(group, AllPeers{}, [&](uint32_t peer) JRA_LAMBDA {
      total += sums[peer];
      if (peer + 1 == group.rank) total += own;
    });
    return total;
  }

  JRA_DEVICE void AddSums() const {
    const auto add = [&](uint32_t wave, uint32_t token) JRA_LAMBDA {
      const uint32_t stripe = wave * platform::kWaveSize + Lane();
      if (stripe >= Stripes()) return;
      const Stripe total = Total(token, stripe);
      const Arguments& given = arguments();
      const Columns<Words::kAligned> result(given.output.At(batch().first_token + token),
                                            given.output_element, 0,
                                            given.stripes * kStripeColumns);
      JRA_UNROLL
      for (uint32_t word = 0; word < Stripe::kWords; ++word) {
        result.Store((FirstStripe() + stripe) * Stripe::kWords + word,
                     result.Narrow(total.words[word]));
      }
    };
    ForEachByWave((Stripes() + platform::kWaveSize - 1) / platform::kWaveSize, batch().tokens, add);
  }

  const Arguments& arguments_;
  Channels<AnyCall>& channels_;
  Shared& shared_;
  uint32_t round_ = platform::BlockIndex();
};

Code CombineCode() { return {platform::Entry<Combine>()}; }

}  // namespace jra
