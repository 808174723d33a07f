// One block's channels to the other ranks of its group: their epochs, headers, waits and faults.
// docs/protocol.md says why the rules are safe.
#pragma once

#include "protocol/waiting.h"

namespace jra {

// Whether the host has checked that every word is whole, aligned and inside one run.
enum class Words { kAligned, kAny };

// What a round's headers carry besides the signature.
enum class Fence { kNone, kAcquire, kReleaseAndAcquire };

enum class Awaited { kPeer, kTeam };

// A kernel's variants: the calls that each is compiled for. The usual group sizes with whole,
// aligned words get code with no conditions in it.
template <uint32_t kRanks>
struct Exactly {
  static constexpr uint32_t kPeers = kRanks - 1;
  static constexpr Words kWords = Words::kAligned;
  static JRA_DEVICE uint32_t PeerCount(const Group&) { return kPeers; }
};

struct AnyCall {
  static constexpr uint32_t kPeers = kMaxPeers;
  static constexpr Words kWords = Words::kAny;
  static JRA_DEVICE uint32_t PeerCount(const Group& group) {
    return platform::Reread(group).size - 1;
  }
};

template <typename Variant>
inline constexpr bool kIsAligned = Variant::kWords == Words::kAligned;

// Sets of peers, for ForEachPeer.
struct AllPeers {
  JRA_DEVICE bool Has(uint32_t) const { return true; }
};

struct OnePeer {
  uint32_t peer;  // or kNoPeer
  // AMD's LLVM would merge the tests into one index, and so move the arrays to scratch.
  JRA_DEVICE bool Has(uint32_t other) const { return other == platform::RecomputeUniform(peer); }
};

// Unrolled, so that arrays that are indexed by peer stay in registers.
template <typename Variant, typename Peers, typename Visit>
JRA_DEVICE void ForEachPeer(const Group& group, Peers peers, Visit visit) {
  const uint32_t count = Variant::PeerCount(group);
  JRA_UNROLL
  for (uint32_t peer = 0; peer < Variant::kPeers; ++peer) {
    if (peer < count && peers.Has(peer)) visit(peer);
  }
}

JRA_DEVICE uint32_t NextEpoch(uint32_t epoch) { return (epoch + 1) | kFirstEpoch; }

// Where `offset` of this block's bank for an epoch lies, from the start of a peer's channels.
JRA_DEVICE uint32_t InBank(uint32_t epoch, uint32_t offset) {
  return platform::BlockIndex() * uint32_t{sizeof(Channel)} + (epoch & 1) * uint32_t{sizeof(Bank)} +
         offset;
}

JRA_DEVICE std::byte* Outbox(const Group& group, uint32_t peer, uint32_t epoch, uint32_t offset) {
  return group.outboxes[peer] + InBank(epoch, offset);
}

JRA_DEVICE std::byte* Inbox(const Group& group, uint32_t peer, uint32_t epoch, uint32_t offset) {
  return reinterpret_cast<std::byte*>(group.control) +
         (group.inboxes[peer] + InBank(epoch, offset));
}

JRA_DEVICE uint32_t PacketOffset(uint32_t index) {
  return uint32_t{offsetof(Bank, packets)} + platform::PacketPairOffset(index);
}

template <typename Variant>
class Channels {
 public:
  // Only starts loads, so that they overlap with the kernel's first loads of its input.
  JRA_DEVICE explicit Channels(const Group& group) : group_(group) {
    BlockState& state = group.control->blocks[platform::BlockIndex()];
    JRA_UNROLL
    for (uint32_t peer = 0; peer < Variant::kPeers; ++peer) {
      epochs_[peer] = platform::LoadFlag(&state.epochs[group.slots[peer]]);
    }
    failed_ = platform::LoadLowHalf(&group.control->abort);
    if (TendedPeer() == 0) overlapped_ = platform::ExchangeLocal(&state.running, 1);
  }

  // Call it once the first loads of the input have started.
  JRA_DEVICE void UseStateFromHere() {
    JRA_UNROLL
    for (uint32_t peer = 0; peer < Variant::kPeers; ++peer) platform::UseFromHere(epochs_[peer]);
    platform::UseFromHere(failed_);
  }

  JRA_DEVICE const Group& group() const { return platform::Reread(group_); }
  JRA_DEVICE uint32_t epoch(uint32_t peer) const { return epochs_[peer]; }
  // A thread that has failed must send nothing: its epochs may be out of step.
  JRA_DEVICE bool failed() const { return failed_ != 0; }

  // For a peer that is not known at compile time: a GPU cannot index its registers.
  JRA_DEVICE uint32_t EpochOfAny(uint32_t peer) const {
    if constexpr (!platform::kIsGpu) return epochs_[peer];
    peer = platform::Recompute(peer);
    uint32_t epoch = 0;
    JRA_UNROLL
    for (uint32_t other = 0; other < Variant::kPeers; ++other) {
      epoch |= Variant::kPeers == 1 || other == peer ? epochs_[other] : 0;
    }
    return epoch;
  }

  // Sends every peer this round's header, and waits for theirs.
  template <Fence kFence>
  JRA_DEVICE void ExchangeHeaders() {
    const Group& group = this->group();
    if constexpr (platform::kIsGpu) {
      const uint32_t peer = TendedPeer();
      if (peer >= Variant::PeerCount(group) || !MaySend()) return;
      SendHeader<kFence>(group, peer);
      AwaitHeader<kFence>(group, peer);
    } else {
      if (!MaySend()) return;
      ForEachPeer<Variant>(group, AllPeers{},
                           [&](uint32_t peer) JRA_LAMBDA { SendHeader<kFence>(group, peer); });
      ForEachPeer<Variant>(group, AllPeers{},
                           [&](uint32_t peer) JRA_LAMBDA { AwaitHeader<kFence>(group, peer); });
    }
  }

  // Called after each poll that found `peer`'s data missing. False means that this thread failed.
  template <Awaited kAwaited = Awaited::kPeer>
  JRA_DEVICE bool KeepWaiting(Wait& wait, uint32_t peer = kNoPeer) {
    if (JRA_RARELY(platform::Backoff(++wait.polls))) LookForFaults<kAwaited>(wait, peer);
    return !failed();
  }

  // For a fault that is this rank's own, or in what `peer` has sent.
  JRA_DEVICE void Fail(FaultKind kind, uint32_t peer = kNoPeer) {
    if (failed()) return;
    Abort(group(), static_cast<uint32_t>(kind), peer);
    failed_ = 1;
  }

  // Without this, only a long wait finds a fault that has come since the kernel began.
  JRA_DEVICE void HeedAbort() { failed_ |= platform::LoadLowHalf(&group().control->abort); }

  // A barrier at which the block agrees on whether it has failed.
  JRA_DEVICE bool Agree() {
    failed_ = platform::BlockAny(failed());
    return !failed();
  }

  // After this barrier the block has read all of the round, which its next header tells the peers.
  JRA_DEVICE bool EndRound() {
    if (JRA_RARELY(!Agree())) return false;
    uint32_t latest = 0;
    JRA_UNROLL
    for (uint32_t peer = 0; peer < Variant::kPeers; ++peer) {
      latest = epochs_[peer] > latest ? epochs_[peer] : latest;
    }
    if (JRA_RARELY(latest >= kLastEpoch - 1)) ErasePackets();
    JRA_UNROLL
    for (uint32_t peer = 0; peer < Variant::kPeers; ++peer)
      epochs_[peer] = NextEpoch(epochs_[peer]);
    return true;
  }

  // Call it after the last EndRound. Saves the epochs, or spreads the fault and returns false.
  JRA_DEVICE bool Close() {
    const Group& group = this->group();
    BlockState& state = group.control->blocks[platform::BlockIndex()];
    if (TendedPeer() == 0) platform::StoreFlag(&state.running, uint32_t{0});
    if (JRA_RARELY(failed())) {
      SpreadFault(group);
      return false;
    }
    ForEachTendedPeer(group, [&](uint32_t peer) JRA_LAMBDA {
      platform::StoreFlag(&state.epochs[group.slots[peer]], EpochOfAny(peer));
    });
    return true;
  }

 private:
  template <typename Visit>
  static JRA_DEVICE void ForEachTendedPeer(const Group& group, Visit visit) {
    if constexpr (platform::kIsGpu) {
      if (TendedPeer() < Variant::PeerCount(group)) visit(TendedPeer());
    } else {
      ForEachPeer<Variant>(group, AllPeers{}, visit);
    }
  }

  template <Fence kFence>
  JRA_DEVICE void SendHeader(const Group& group, uint32_t peer) const {
    const uint32_t epoch = EpochOfAny(peer);
    auto* flag = reinterpret_cast<uint64_t*>(Outbox(group, peer, epoch, offsetof(Bank, header)));
    const uint64_t header = uint64_t{epoch} << 32 | group.signature;
    kFence == Fence::kReleaseAndAcquire ? platform::StorePublishingFlag(flag, header)
                                        : platform::StoreFlag(flag, header);
  }

  template <Fence kFence>
  JRA_DEVICE void AwaitHeader(const Group& group, uint32_t peer) {
    constexpr bool kAcquiring = kFence != Fence::kNone;
    const uint32_t epoch = EpochOfAny(peer);
    auto* flag = reinterpret_cast<uint64_t*>(Inbox(group, peer, epoch, offsetof(Bank, header)));
    uint64_t header;
    Wait wait;
    do {
      header = kAcquiring ? platform::LoadPublishingFlag(flag) : platform::LoadFlag(flag);
    } while (header >> 32 != epoch && KeepWaiting(wait, peer));
    if (kAcquiring) platform::AcquireWrites();
    if (JRA_RARELY(static_cast<uint32_t>(header) != group.signature) && !failed()) {
      const Group& cold = this->group();
      platform::StoreFlag(&cold.host->peer_signatures[cold.slots[peer]],
                          static_cast<uint32_t>(header));
      Abort(cold, static_cast<uint32_t>(FaultKind::kMismatch), peer);
      failed_ = 1;
    }
  }

  JRA_DEVICE bool MaySend() {
    platform::UseFromHere(overlapped_);
    if (JRA_RARELY(overlapped_)) Fail(FaultKind::kOverlap);
    return !failed();
  }

  template <Awaited kAwaited>
  JRA_DEVICE void LookForFaults(Wait& wait, uint32_t peer) {
    const Group& group = this->group();
    failed_ |= static_cast<uint32_t>(platform::LoadFlag(&group.control->abort));
    if (!wait.IsTimeToLook()) return;
    peer = platform::Recompute(peer);
    const uint64_t timeout = platform::LoadFlag(&group.host->timeout);
    const bool departed = kAwaited == Awaited::kPeer &&
                          platform::LoadFlag(&group.host->departed) >> group.slots[peer] & 1;
    const uint32_t kind = wait.Look(timeout, departed, peer);
    if (kind != 0 && !failed()) {
      Abort(group, kind, peer);
      failed_ = 1;
    }
  }

  // Epochs are about to repeat, and an old packet must not pass for a new one.
  JRA_DEVICE void ErasePackets() const {
    const Group& group = this->group();
    JRA_NO_UNROLL
    for (uint32_t peer = 0; peer < Variant::PeerCount(group); ++peer) {
      const uint32_t epoch = EpochOfAny(peer);
      JRA_NO_UNROLL
      for (uint32_t index = platform::ThreadIndex();
           index < kPacketPairs && epoch >= kLastEpoch - 1; index += platform::ThreadCount()) {
        platform::StorePackets(Inbox(group, peer, epoch, PacketOffset(index)), {0, 0});
      }
    }
    platform::FenceWrites();
    platform::BlockBarrier();
  }

  const Group& group_;
  uint32_t epochs_[Variant::kPeers];
  uint32_t failed_;
  uint32_t overlapped_ = 0;
};

}  // namespace jra
