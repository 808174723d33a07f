// Device primitives for your own kernels on a symmetric buffer, for HIP, CUDA and the CPU.
// Compile as C++20 with -I$(jra.symmetric.include_dir()); see docs/symmetric-memory.md.
//
// Only namespace jax_rocm_ar and JRA_DEVICE are public. On the CPU a kernel is a plain function:
// one block of one thread. On a GPU, blocks have one dimension and up to 512 threads, in whole
// waves.
#pragma once

#if defined(__HIP__)
#define JRA_PLATFORM_HIP
#elif defined(__CUDACC__)
#define JRA_PLATFORM_CUDA
#else
#define JRA_PLATFORM_HOST
#endif

#include "protocol/signals.h"
#include "protocol/table.h"

namespace jax_rocm_ar {

using jra::platform::BlockIndex;
using jra::platform::ThreadCount;
using jra::platform::ThreadIndex;

// The table that `Buffer.call` passes. It lies in device memory, so only kernels may read it.
class Peers {
 public:
  JRA_DEVICE explicit Peers(const void* table) : table_(*static_cast<const jra::Table*>(table)) {}

  // False after a fault, and in a kernel that was built for a release with another layout. Touch no
  // buffer then, and fill your result with NaN.
  JRA_DEVICE bool ok() const { return table_.format == jra::kTableFormat && table_.data[0]; }

  JRA_DEVICE uint32_t rank() const { return table_.rank; }
  JRA_DEVICE uint32_t size() const { return table_.size; }
  JRA_DEVICE uint32_t bytes() const { return table_.bytes; }

  // The buffer of a rank below size(), aligned to 256 bytes.
  template <typename T>
  JRA_DEVICE T* Data(uint32_t rank) const {
    return reinterpret_cast<T*>(table_.data[rank]);
  }

  // All threads of a block call the next three together. False means a fault, which is reported.

  // Whoever sees the signal also sees what this block wrote before it. One block at a time may send
  // to one signal of one rank.
  JRA_DEVICE bool Add(uint32_t rank, uint32_t signal, uint32_t value = 1) const {
    return Send(rank, signal, /*sets=*/false, value);
  }
  JRA_DEVICE bool Set(uint32_t rank, uint32_t signal, uint32_t value) const {
    return Send(rank, signal, /*sets=*/true, value);
  }

  // As `Buffer.wait(signal)`: for one more than the last wait on this rank's signal.
  JRA_DEVICE bool Wait(uint32_t signal) const { return Await(signal, jra::Until::kNext, 1); }
  JRA_DEVICE bool WaitAtLeast(uint32_t signal, uint32_t value) const {
    return Await(signal, jra::Until::kAtLeast, value);
  }
  JRA_DEVICE bool WaitEqual(uint32_t signal, uint32_t value) const {
    return Await(signal, jra::Until::kEqual, value);
  }

 private:
  // One thread does `work` with the signal.
  template <typename Work>
  JRA_DEVICE bool WithSignal(uint32_t rank, uint32_t signal, Work work) const {
    if (!ok()) return false;
    const jra::Group& group = table_.group;
    bool failed = false;
    if (ThreadIndex() == 0) {
      failed = jra::platform::LoadFlag(&group.control->abort) != 0;
      if (!failed && (rank >= size() || signal >= table_.signals)) {
        const auto kind =
            rank >= size() ? jra::FaultKind::kNoSuchPeer : jra::FaultKind::kNoSuchSignal;
        jra::Abort(group, static_cast<uint32_t>(kind), jra::kNoPeer);
        failed = true;
      }
      failed = failed || !work(jra::SignalOf(table_.data[rank], signal));
    }
    failed = jra::platform::BlockAny(failed);
    if (failed) jra::SpreadFault(group);
    return !failed;
  }

  JRA_DEVICE bool Send(uint32_t rank, uint32_t signal, bool sets, uint32_t value) const {
    jra::platform::ReleaseWrites();
    jra::platform::BlockBarrier();
    return WithSignal(rank, signal, [&](jra::SignalWords* words) JRA_LAMBDA {
      jra::SignalStore(words, table_.position, sets, value).Publish();
      return true;
    });
  }

  JRA_DEVICE bool Await(uint32_t signal, jra::Until until, uint32_t value) const {
    return WithSignal(rank(), signal, [&](jra::SignalWords* words) JRA_LAMBDA {
      return jra::AwaitSignal(table_.group, words, until, value);
    });
  }

  const jra::Table& table_;
};

}  // namespace jax_rocm_ar
