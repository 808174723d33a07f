// One block's channels to the other ranks of its group: their epochs, headers, waits and faults.
// docs/protocol.md says why the rules are safe.
#pragma once

#include "protocol/waiting.h"

namespace jra {

// The calls that a kernel is compiled for. The usual group sizes with whole, aligned words get code
// with no conditions in it.
template <uint32_t kRanks>
struct Exactly {
  static constexpr uint32_t kPeers = kRanks - 1;
  static constexpr bool kRagged = false;
  static JRA_DEVICE uint32_t PeerCount(const Group&) { return kPeers; }
};

struct AnyCall {
  static constexpr uint32_t kPeers = kMaxPeers;
  static constexpr bool kRagged = true;
  static JRA_DEVICE uint32_t PeerCount(const Group& group) {
    return platform::Reread(group).size - 1;
  }
};

// Sets of peers, for ForEachPeer.
struct AllPeers {
  JRA_DEVICE bool Has(uint32_t) const { return true; }
};

struct OnePeer {
  uint32_t peer;  // or kNoPeer
  JRA_DEVICE bool Has(uint32_t other) const { return other == peer; }
};

// Unrolled, so that arrays that are indexed by peer stay in registers.
template <typename Fit, typename Peers, typename Visit>
JRA_DEVICE void ForEachPeer(const Group& group, Peers peers, Visit visit) {
  const uint32_t count = Fit::PeerCount(group);
  JRA_UNROLL
  for (uint32_t peer = 0; peer < Fit::kPeers; ++peer) {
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

template <typename Fit>
class Channels {
 public:
  // Only starts loads, so that they overlap with the kernel's first loads of its input.
  JRA_DEVICE explicit Channels(const Group& group) : group_(group) {
    BlockState& state = group.control->blocks[platform::BlockIndex()];
    JRA_UNROLL
    for (uint32_t peer = 0; peer < Fit::kPeers; ++peer) {
      epochs_[peer] = platform::LoadFlag(&state.epochs[group.slots[peer]]);
    }
    failed_ = static_cast<uint32_t>(platform::LoadFlag(&group.control->abort));
    if (TendedPeer() == 0) overlapped_ = platform::ExchangeLocal(&state.running, 1);
  }

  JRA_DEVICE const Group& group() const { return platform::Reread(group_); }
  JRA_DEVICE uint32_t epoch(uint32_t peer) const { return epochs_[peer]; }
  // A thread that has failed must send nothing: its epochs may be out of step.
  JRA_DEVICE bool failed() const { return failed_ != 0; }

  // Sends every peer this round's header, and waits for theirs. With kPublishing, the headers also
  // carry the release of the data before them, and with kAcquiring the acquire.
  template <bool kPublishing, bool kAcquiring = kPublishing>
  JRA_DEVICE void ExchangeHeaders() {
    const Group& group = this->group();
    if constexpr (platform::kIsGpu) {
      const uint32_t peer = TendedPeer();
      if (peer >= Fit::PeerCount(group) || !MaySend()) return;
      SendHeader<kPublishing>(group, peer);
      AwaitHeader<kAcquiring>(group, peer);
    } else {
      if (!MaySend()) return;
      ForEachPeer<Fit>(group, AllPeers{},
                       [&](uint32_t peer) JRA_LAMBDA { SendHeader<kPublishing>(group, peer); });
      ForEachPeer<Fit>(group, AllPeers{},
                       [&](uint32_t peer) JRA_LAMBDA { AwaitHeader<kAcquiring>(group, peer); });
    }
  }

  // Called after each poll that found `peer`'s data missing. False means that this thread failed.
  template <bool kForPeer = true>
  JRA_DEVICE bool KeepWaiting(Wait& wait, uint32_t peer = kNoPeer) {
    if (JRA_RARELY(platform::Backoff(++wait.polls))) LookForFaults<kForPeer>(wait, peer);
    return !failed();
  }

  // For a fault that is this rank's own.
  JRA_DEVICE void Fail(FaultKind kind) {
    if (failed()) return;
    Abort(group(), static_cast<uint32_t>(kind), kNoPeer);
    failed_ = 1;
  }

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
    for (uint32_t peer = 0; peer < Fit::kPeers; ++peer) {
      latest = epochs_[peer] > latest ? epochs_[peer] : latest;
    }
    if (JRA_RARELY(latest >= kLastEpoch - 1)) ErasePackets();
    JRA_UNROLL
    for (uint32_t peer = 0; peer < Fit::kPeers; ++peer) epochs_[peer] = NextEpoch(epochs_[peer]);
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
      if (TendedPeer() < Fit::PeerCount(group)) visit(TendedPeer());
    } else {
      ForEachPeer<Fit>(group, AllPeers{}, visit);
    }
  }

  // For a peer that is not known at compile time: a GPU cannot index its registers.
  JRA_DEVICE uint32_t EpochOfAny(uint32_t peer) const {
    if constexpr (!platform::kIsGpu) return epochs_[peer];
    peer = platform::Recompute(peer);
    uint32_t epoch = 0;
    JRA_UNROLL
    for (uint32_t other = 0; other < Fit::kPeers; ++other) {
      epoch |= Fit::kPeers == 1 || other == peer ? epochs_[other] : 0;
    }
    return epoch;
  }

  template <bool kPublishing>
  JRA_DEVICE void SendHeader(const Group& group, uint32_t peer) const {
    const uint32_t epoch = EpochOfAny(peer);
    auto* flag = reinterpret_cast<uint64_t*>(Outbox(group, peer, epoch, offsetof(Bank, header)));
    const uint64_t header = uint64_t{epoch} << 32 | group.signature;
    kPublishing ? platform::StorePublishingFlag(flag, header) : platform::StoreFlag(flag, header);
  }

  template <bool kAcquiring>
  JRA_DEVICE void AwaitHeader(const Group& group, uint32_t peer) {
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
    if (JRA_RARELY(overlapped_)) Fail(FaultKind::kOverlap);
    return !failed();
  }

  template <bool kForPeer>
  JRA_DEVICE void LookForFaults(Wait& wait, uint32_t peer) {
    const Group& group = this->group();
    peer = platform::Recompute(peer);
    failed_ |= static_cast<uint32_t>(platform::LoadFlag(&group.control->abort));
    const uint64_t patience = platform::LoadFlag(&group.host->patience);
    const bool departed =
        kForPeer && platform::LoadFlag(&group.host->departed) >> group.slots[peer] & 1;
    const uint32_t kind = wait.Look(patience, departed, peer);
    if (kind != 0 && !failed()) {
      Abort(group, kind, peer);
      failed_ = 1;
    }
  }

  // Epochs are about to repeat, and an old packet must not pass for a new one.
  JRA_DEVICE void ErasePackets() const {
    const Group& group = this->group();
    JRA_NO_UNROLL
    for (uint32_t peer = 0; peer < Fit::PeerCount(group); ++peer) {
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
  uint32_t epochs_[Fit::kPeers];
  uint32_t failed_;
  uint32_t overlapped_ = 0;
};

}  // namespace jra
