// What a kernel may ask of its platform. Each vendor's header defines all of it:
//
//   ThreadIndex, ThreadCount, BlockIndex   where this thread is
//   BlockBarrier, BlockAny                 a barrier; one that tells whether any thread said true
//   JRA_SHARED, FromLane                   memory that a block shares; another lane's value
//   Ballot, LowestBit                      a bit for each lane that says true; the first such lane
//   Uniform                                returns a value that all lanes of the wave have, and
//                                          tells the compiler so
//   AddShared                              an atomic addition in that memory
//   LoadData, StoreData                    plain accesses; on a GPU, aligned to their size
//   LoadOnce, StoreOnce                    the same, for data that a cache need not keep
//   LoadFlag, StoreFlag                    relaxed atomics that peers and the host see
//   LoadLowHalf                            LoadFlag, for one who needs only 4 of its 8 bytes
//   ExchangeLocal                          an atomic swap on this device's own memory
//   LoadPackets, StorePackets              two packets, each of which arrives whole
//   PacketPairOffset                       where in a packet region the pair of an index lies
//   Reread, Recompute                      return their argument, but keep the compiler from
//                                          holding what it derives from it in registers; Reread
//                                          takes only parts of the kernel's arguments
//   RecomputeUniform                       the same, for a value that all threads share
//   StartLoads                             the loads before it start before what follows it
//   UseFromHere                            keeps all uses of a loaded value, and so the wait for
//                                          it, behind the loads that have been started
//   Unfused                                keeps a product apart from the addition that follows
//   RoundedProduct                         the same for floats
//   AwaitLoads                             waits now, so that no wait falls between later accesses
//   ReleaseWrites, StorePublishingFlag     every writer calls the first and passes a barrier;
//                                          then one thread calls the second
//   LoadPublishingFlag, AcquireWrites      one thread polls with the first, then calls the
//                                          second; readers pass a barrier after it
//   AcquireFlags                           the same, after polling with LoadFlag
//   FenceWrites                            this thread's writes land before anything that follows
//   Clock, Backoff                         ticks; a pause in a wait, which is true when it is
//                                          time to look for faults
//   kPeriodBits                            log2 of the ticks between a wait's looks at the host
//   PackBf16, PackF16, UnpackF16           conversions that round to nearest even
//   Entry<Kernel>()                        what platform::Launch takes
#pragma once

#include <cstddef>
#include <cstdint>

#include "platform/limits.h"

#define JRA_RARELY(condition) __builtin_expect(static_cast<bool>(condition), false)

namespace jra::platform {

struct PacketPair {
  uint64_t first;
  uint64_t second;
};

struct FloatPair {
  float low;
  float high;
};

}  // namespace jra::platform

#if defined(JRA_PLATFORM_HIP)
#include "platform/hip_device.h"
#elif defined(JRA_PLATFORM_CUDA)
#include "platform/cuda_device.h"
#else
#include "platform/host_device.h"
#endif

namespace jra::platform {

// Only NVIDIA's caches gain from a hint: on AMD, peers do not cache the arena.
#if !defined(JRA_PLATFORM_CUDA)
template <typename T>
JRA_DEVICE T LoadOnce(const std::byte* address) {
  return LoadData<T>(address);
}

template <typename T>
JRA_DEVICE void StoreOnce(std::byte* address, const T& value) {
  StoreData(address, value);
}
#endif

// Only AMD's compiler needs help with where to wait.
#if !defined(JRA_PLATFORM_HIP)
JRA_DEVICE void StartLoads() {}
template <typename T>
JRA_DEVICE void UseFromHere(T&) {}
JRA_DEVICE uint32_t Unfused(uint32_t product) { return product; }
JRA_DEVICE void AwaitLoads() {}
JRA_DEVICE uint32_t LoadLowHalf(const uint64_t* flag) { return LoadFlag(flag); }
#endif

}  // namespace jra::platform
