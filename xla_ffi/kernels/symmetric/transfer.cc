// One-sided copies between an array and a symmetric buffer. With no bytes, they only signal or
// wait. A launch that does either has a single block.

#include "kernels/common/collective.h"
#include "kernels/symmetric/lookup.h"
#include "protocol/readers.h"

namespace jra {
namespace {

constexpr uint32_t kAnyValue = 0xffffffff;
// A signal wraps, so a wait for a larger count would take it as reached.
constexpr uint32_t kLargestCount = 0x7fffffff;

// Where a transfer goes, once its operands have been checked.
struct Target {
  JRA_DEVICE Target(const TransferArguments& arguments, uint32_t largest_value) {
    const Group& group = arguments.group;
    // Negative operands become large ones.
    const uint32_t rank =
        arguments.peer ? platform::LoadData<uint32_t>(arguments.peer) : group.rank;
    const uint32_t row = platform::LoadData<uint32_t>(arguments.row);
    const uint32_t index = platform::LoadData<uint32_t>(arguments.signal);
    value = platform::LoadData<uint32_t>(arguments.value);
    failed = platform::LoadFlag(&group.control->abort) != 0;
    const Lookup lookup(group, arguments.buffer);
    std::byte* data = lookup.DataOf(rank);
    position = lookup.Position();
    rows = data + row * arguments.row_bytes;
    signal = SignalOf(data, index);

    const FaultKind fault = !lookup.IsLive()             ? FaultKind::kFreed
                            : rank >= group.size         ? FaultKind::kNoSuchPeer
                            : row > arguments.last_row   ? FaultKind::kNoSuchRows
                            : index >= arguments.signals ? FaultKind::kNoSuchSignal
                            : value > largest_value      ? FaultKind::kBadCount
                                                         : FaultKind::kNone;
    if (JRA_RARELY(fault != FaultKind::kNone) && !failed) {
      Abort(group, static_cast<uint32_t>(fault), kNoPeer);
      failed = true;
    }
  }

  std::byte* rows;
  SignalWords* signal;
  uint32_t value;
  uint32_t position;
  bool failed;
};

using BulkWord = Bulk::Word;

JRA_DEVICE Shards PartOfBlock(std::byte* base, const TransferArguments& arguments) {
  const uint32_t begin = platform::BlockIndex() * arguments.block_bytes;
  const uint32_t bytes = Min(arguments.block_bytes, arguments.bytes - begin);
  return {base + begin, bytes, bytes, 0, bytes};
}

JRA_DEVICE uint32_t WordsOf(const Shards& part) {
  return (part.buffer_bytes + BulkWord::kBytes - 1) / BulkWord::kBytes;
}

template <Words kWords, uint32_t kBatch>
JRA_DEVICE void CopyWords(const Shards& to, const Shards& from, uint32_t first, uint32_t count) {
  const ShardAccess<BulkWord, Split::kWhole, kWords> input(from), output(to);
  BulkWord words[kBatch];
  Batches(
      words, count,
      [&](uint32_t index, BulkWord& word) JRA_LAMBDA { word = input.Load(0, first + index); },
      [&](uint32_t index, const BulkWord& word)
          JRA_LAMBDA { output.Store(0, first + index, word); });
}

JRA_DEVICE void Copy(const Shards& to, const Shards& from) {
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(to.base) | reinterpret_cast<uintptr_t>(from.base);
  const bool aligned = !platform::kIsGpu || addresses % BulkWord::kBytes == 0;
  const uint32_t whole = aligned ? to.buffer_bytes / BulkWord::kBytes : 0;
  CopyWords<Words::kAligned, platform::kIsGpu ? 4 : 1>(to, from, 0, whole);
  CopyWords<Words::kAny, 1>(to, from, whole, WordsOf(to) - whole);
}

}  // namespace

struct Put {
  using Arguments = TransferArguments;

  static JRA_DEVICE void Run(const Arguments& arguments) {
    const Readers readers(arguments.group);
    const Target target(arguments, kAnyValue);
    if (JRA_RARELY(!readers.Await(platform::Reread(arguments.group), target.failed))) {
      return SpreadFault(platform::Reread(arguments.group));
    }
    const bool leads = TendedPeer() == 0;
    const bool signals = arguments.signalling != Signalling::kNone;
    SignalStore store;
    if (leads && signals) {
      store = {target.signal, target.position, arguments.signalling == Signalling::kSet,
               target.value};
    }
    Copy(PartOfBlock(target.rows, arguments), PartOfBlock(arguments.array, arguments));
    platform::ReleaseWrites();
    platform::BlockBarrier();
    // Without a signal, a flag of a later kernel vouches for the data, and has no release itself.
    if (leads) signals ? store.Publish() : platform::FenceWrites();
  }
};

struct Get {
  using Arguments = TransferArguments;

  static JRA_DEVICE void Run(const Arguments& arguments) {
    const bool counts =
        arguments.signalling == Signalling::kAwait && arguments.until == Until::kNext;
    const Target target(arguments, counts ? kLargestCount : kAnyValue);
    bool failed = target.failed;
    if (arguments.signalling == Signalling::kAwait && TendedPeer() == 0 && !failed) {
      failed = !AwaitSignal(platform::Reread(arguments.group), target.signal, arguments.until,
                            target.value);
    }
    const Shards part = PartOfBlock(arguments.array, arguments);
    if (!JRA_RARELY(platform::BlockAny(failed))) {
      return Copy(part, PartOfBlock(target.rows, arguments));
    }
    SpreadFault(platform::Reread(arguments.group));
    Fill<BulkWord, Split::kWhole>(part, 1, 0, WordsOf(part), arguments.poison);
  }
};

Code PutCode() { return {platform::Entry<Put>()}; }
Code GetCode() { return {platform::Entry<Get>()}; }

}  // namespace jra
