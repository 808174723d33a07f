// The slices for one peer count as a series of tiles, each slice from a new one. Block b moves
// tiles b, b + blocks and so on. The notes of its first round tell the peer where each slice goes,
// and how long this rank's longest series is. All ranks go on until the longest of all has passed.
#include "kernels/catalogue.h"
#include "kernels/routing/waves.h"
#include "protocol/parcels.h"

namespace jra {

class RaggedAllToAll {
 public:
  using Arguments = RaggedArguments;

  static JRA_DEVICE void Run(const Arguments& arguments) {
    JRA_SHARED Shared shared;
    Channels<AnyCall> channels(arguments.group);
    RaggedAllToAll(arguments, channels, shared).Exchange();
    if (JRA_RARELY(!channels.Close())) {
      const Arguments& cold = platform::Reread(arguments);
      FillRows(cold.output, cold.poison);
    }
  }

 private:
  static constexpr uint32_t kParcelTiles = kParcelBytes / kTileBytes;
  static constexpr uint32_t kOutOfRange = 0xffffffff;
  static_assert(kMaxSlices / 2 + 1 <= kMaxNotes);

  // In the order of the index arrays.
  struct Slices {
    uint32_t offsets[kMaxSlices];
    uint32_t sizes[kMaxSlices];
    uint32_t ends[kMaxSlices];  // in tiles, of the series for one rank
  };

  struct Shared {
    Slices sent;
    Slices received;
    uint32_t longest[kMaxRanks];  // of each sender's series
  };

  struct Tile {
    uint64_t offset;
    uint32_t bytes;  // none past the end of its series
  };

  JRA_DEVICE RaggedAllToAll(const Arguments& arguments, Channels<AnyCall>& channels, Shared& shared)
      : arguments_(arguments), channels_(channels), shared_(shared) {}

  JRA_DEVICE const Arguments& arguments() const { return platform::Reread(arguments_); }

  JRA_DEVICE void Exchange() {
    ForEachByWave(arguments().group.size, [&](uint32_t rank) JRA_LAMBDA { AnnounceTo(rank); });
    if (!channels_.Agree()) return;
    uint32_t longest = AnnounceLongest();
    uint32_t first = platform::BlockIndex();
    JRA_NO_UNROLL
    do {
      Send(first, longest);
      if (!Bulk::AwaitPeers(channels_)) return;
      if (first == platform::BlockIndex()) {
        ForEachByWave(arguments().group.size, [&](uint32_t rank) JRA_LAMBDA { Learn(rank); });
        if (!channels_.Agree()) return;
        longest = Largest([&](uint32_t rank) JRA_LAMBDA { return shared_.longest[rank]; });
      }
      Receive(first, longest);
      first += arguments().blocks * kParcelTiles;
    } while (channels_.EndRound() && first < longest);
  }

  JRA_DEVICE uint32_t IndexAt(const std::byte* array, uint32_t slice) const {
    const uint32_t is_wide = arguments().index_bytes / 8;
    const uint32_t low = LoadNumber(array, slice << is_wide);
    const uint32_t high = LoadNumber(array, (slice << is_wide) + is_wide);
    return is_wide && high ? kOutOfRange : low;
  }

  // A negative number counts as one above 2^31, and no buffer has that many rows.
  static JRA_DEVICE bool LiesIn(const Rows& rows, uint32_t offset, uint32_t size) {
    return size == 0 || (offset <= rows.count && size <= rows.count - offset);
  }

  JRA_DEVICE uint32_t TilesOf(uint32_t rows) const {
    return (uint64_t{rows} * arguments().input.row_bytes + kTileBytes - 1) / kTileBytes;
  }

  JRA_DEVICE void AnnounceTo(uint32_t rank) {
    RunningTotal sent_tiles, received_tiles;
    JRA_NO_UNROLL
    for (uint32_t start = 0; start < arguments().slices; start += platform::kWaveSize) {
      const Arguments& given = arguments();
      // Lanes past the end repeat the last slice, since all must take part in the totals.
      const uint32_t index = Min(start + Lane(), given.slices - 1);
      const uint32_t slice = rank * given.slices + index;
      const uint32_t from = IndexAt(given.input_offsets, slice);
      const uint32_t size = IndexAt(given.send_sizes, slice);
      const uint32_t to = IndexAt(given.output_offsets, slice);
      const uint32_t expected = IndexAt(given.recv_sizes, slice);
      const uint32_t sent_end = sent_tiles.Add(TilesOf(size));
      const uint32_t received_end = received_tiles.Add(TilesOf(expected));
      if (JRA_RARELY(!LiesIn(given.input, from, size))) channels_.Fail(FaultKind::kBadSlice);
      if (index != start + Lane() || channels_.failed()) continue;
      shared_.sent.offsets[slice] = from;
      shared_.sent.sizes[slice] = size;
      shared_.sent.ends[slice] = sent_end;
      shared_.received.offsets[slice] = to;  // Only this rank's own keep that.
      shared_.received.sizes[slice] = expected;
      shared_.received.ends[slice] = received_end;
      if (rank != given.group.rank) {
        Parcels(channels_).SendNote(PeerOf(given.group, rank), index, {to, size});
      }
    }
  }

  template <typename ValueOf>
  JRA_DEVICE uint32_t Largest(ValueOf value_of) const {
    uint32_t largest = 0;
    JRA_NO_UNROLL
    for (uint32_t rank = 0; rank < arguments().group.size; ++rank) {
      const uint32_t value = value_of(rank);
      largest = value > largest ? value : largest;
    }
    return platform::Uniform(largest);
  }

  JRA_DEVICE uint32_t AnnounceLongest() {
    const uint32_t slices = arguments().slices;
    const uint32_t longest = Largest(
        [&](uint32_t rank) JRA_LAMBDA { return shared_.sent.ends[(rank + 1) * slices - 1]; });
    if (platform::ThreadIndex() == 0) shared_.longest[arguments().group.rank] = longest;
    ForEachByThread(0, arguments().group.size - 1, [&](uint32_t peer) JRA_LAMBDA {
      Parcels(channels_).SendNote(peer, slices, {longest, 0});
    });
    return longest;
  }

  JRA_DEVICE void Learn(uint32_t rank) {
    const Arguments& given = arguments();
    const uint32_t peer = rank == given.group.rank ? kNoPeer : PeerOf(given.group, rank);
    JRA_NO_UNROLL
    for (uint32_t index = Lane(); index < given.slices + (peer != kNoPeer);
         index += platform::kWaveSize) {
      const uint32_t slice = rank * given.slices + index;
      const Note note = peer == kNoPeer
                            ? Note{shared_.received.offsets[slice], shared_.sent.sizes[slice]}
                            : Parcels(channels_).NoteFrom(peer, index);
      if (index == given.slices) {
        shared_.longest[rank] = note.first;
        continue;
      }
      const auto [offset, size] = note;
      shared_.received.offsets[slice] = offset;
      const bool is_expected = size == shared_.received.sizes[slice];
      if (JRA_RARELY(!is_expected || !LiesIn(given.output, offset, size))) {
        channels_.Fail(is_expected ? FaultKind::kBadOutputOffset : FaultKind::kUnequalSizes, peer);
      }
    }
  }

  // Where in its buffer a tile of the series for `rank` lies.
  JRA_DEVICE Tile Find(const Slices& slices, uint32_t rank, uint32_t tile) const {
    const Arguments& given = arguments();
    const uint32_t first = rank * given.slices, end = first + given.slices;
    uint32_t slice = first, start = 0;
    JRA_NO_UNROLL
    for (uint32_t past = end; slice < past;) {
      const uint32_t middle = (slice + past) / 2, ends = platform::Uniform(slices.ends[middle]);
      if (ends <= tile) {
        slice = middle + 1;
        start = ends;
      } else {
        past = middle;
      }
    }
    if (slice == end) return {};
    const uint64_t skipped = uint64_t{tile - start} * kTileBytes;
    const uint64_t left = uint64_t{slices.sizes[slice]} * given.input.row_bytes - skipped;
    return {uint64_t{slices.offsets[slice]} * given.input.row_bytes + skipped,
            left < kTileBytes ? static_cast<uint32_t>(left) : kTileBytes};
  }

  // Calls `visit(index, place, tile)` for each index below `count` and each place in a parcel.
  template <typename Visit>
  JRA_DEVICE void ForEachTile(uint32_t count, uint32_t first, uint32_t longest, Visit visit) const {
    uint32_t places = 0;
    JRA_NO_UNROLL
    while (places < kParcelTiles && first + places * arguments().blocks < longest) ++places;
    ForEachByWave(count, places, [&](uint32_t index, uint32_t place) JRA_LAMBDA {
      visit(index, place * kTileBytes, first + place * arguments().blocks);
    });
  }

  JRA_DEVICE void Copy(std::byte* target, const std::byte* source, uint32_t bytes) const {
    CopyTile<kTileBytes>(source, bytes, arguments().is_aligned,
                         [&](auto store) JRA_LAMBDA { store(target); });
  }

  JRA_DEVICE void Send(uint32_t first, uint32_t longest) const {
    ForEachTile(arguments().group.size - 1, first, longest,
                [&](uint32_t peer, uint32_t place, uint32_t tile) JRA_LAMBDA {
                  const Tile from = Find(shared_.sent, RankOf(arguments().group, peer), tile);
                  if (from.bytes == 0) return;
                  Copy(Parcels(channels_).To(peer) + place, arguments().input.base + from.offset,
                       from.bytes);
                });
  }

  JRA_DEVICE void Receive(uint32_t first, uint32_t longest) const {
    ForEachTile(arguments().group.size, first, longest,
                [&](uint32_t rank, uint32_t place, uint32_t tile) JRA_LAMBDA {
                  const Tile to = Find(shared_.received, rank, tile);
                  if (to.bytes == 0) return;
                  const Arguments& given = arguments();
                  const std::byte* source =
                      rank == given.group.rank
                          ? given.input.base + Find(shared_.sent, rank, tile).offset
                          : Parcels(channels_).From(PeerOf(given.group, rank)) + place;
                  Copy(given.output.base + to.offset, source, to.bytes);
                });
  }

  const Arguments& arguments_;
  Channels<AnyCall>& channels_;
  Shared& shared_;
};

Code RaggedAllToAllCode() { return {platform::Entry<RaggedAllToAll>()}; }

}  // namespace jra
