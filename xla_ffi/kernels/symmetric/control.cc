// The calls on a symmetric buffer that move no data. Each has a single block.

#include "kernels/symmetric/direct_read.h"
#include "protocol/readers.h"

namespace jra {

struct Barrier {
  using Arguments = TableArguments;

  static JRA_DEVICE void Run(const Arguments& arguments) {
    Channels<AnyCall> channels(arguments.group);
    OpeningRound(channels, Lookup(arguments.group, arguments.buffer));
    channels.Close();
  }
};

struct FillTable {
  using Arguments = TableArguments;

  static JRA_DEVICE void Run(const Arguments& arguments) {
    const Group& group = arguments.group;
    const Lookup lookup(group, arguments.buffer);
    const bool aborted = platform::LoadFlag(&group.control->abort) != 0;
    if (!lookup.IsLive() && !aborted) {
      Abort(group, static_cast<uint32_t>(FaultKind::kFreed), kNoPeer);
    }
    const bool failed = !Readers(group).Await(group, aborted || !lookup.IsLive());
    if (failed) SpreadFault(group);
    if (platform::ThreadIndex() != 0) return;

    Table& table = *arguments.table;
    JRA_NO_UNROLL
    for (uint32_t rank = 0; rank < kMaxRanks; ++rank) {
      Store(table.data[rank], rank < group.size && !failed ? lookup.DataOf(rank) : nullptr);
    }
    Store(table.rank, group.rank);
    Store(table.size, group.size);
    Store(table.bytes, arguments.bytes);
    Store(table.format, kTableFormat);
    Store(table.signals, arguments.signals);
    Store(table.position, lookup.Position());
    JRA_NO_UNROLL
    for (uint32_t offset = 0; offset < sizeof(Group); offset += sizeof(uint64_t)) {
      uint64_t word;
      __builtin_memcpy(
          &word, __builtin_assume_aligned(reinterpret_cast<const std::byte*>(&group) + offset, 8),
          sizeof(word));
      platform::StoreData(reinterpret_cast<std::byte*>(&table.group) + offset, word);
    }
  }

  template <typename T>
  static JRA_DEVICE void Store(T& field, T value) {
    platform::StoreData(reinterpret_cast<std::byte*>(&field), value);
  }
};

Code BarrierCode() { return {platform::Entry<Barrier>()}; }
Code FillTableCode() { return {platform::Entry<FillTable>()}; }

}  // namespace jra
