// platform/device.h for the CPU, where a rank is one block of one thread.
#pragma once

#include <sched.h>

#include <bit>
#include <chrono>
#include <thread>

#define JRA_DEVICE inline __attribute__((always_inline))
#define JRA_LAMBDA __attribute__((always_inline))
#define JRA_SHARED
#define JRA_UNROLL
#define JRA_NO_UNROLL

namespace jra::platform {

template <typename To, typename From>
JRA_DEVICE To BitCast(const From& from) {
  return __builtin_bit_cast(To, from);
}

template <typename T>
JRA_DEVICE const T& Reread(const T& argument) {
  return argument;
}

JRA_DEVICE uint32_t Recompute(uint32_t value) { return value; }
JRA_DEVICE uint32_t RecomputeUniform(uint32_t value) { return value; }

JRA_DEVICE uint32_t ThreadIndex() { return 0; }
JRA_DEVICE uint32_t ThreadCount() { return 1; }
JRA_DEVICE uint32_t BlockIndex() { return 0; }

JRA_DEVICE float FromLane(float value, uint32_t) { return value; }
JRA_DEVICE uint32_t Ballot(bool vote) { return vote; }
JRA_DEVICE uint32_t LowestBit(uint32_t) { return 0; }
JRA_DEVICE uint32_t Uniform(uint32_t value) { return value; }
JRA_DEVICE void AddShared(uint32_t* word, uint32_t value) { *word += value; }
JRA_DEVICE float RoundedProduct(float a, float b) { return a * b; }
JRA_DEVICE void BlockBarrier() {}
JRA_DEVICE bool BlockAny(bool vote) { return vote; }

// Inside a template, GCC would drop may_alias, and then copy floats before they are written.
typedef uint32_t AnyBytes __attribute__((vector_size(32), aligned(1), may_alias));

// Copies by 32-byte vectors, which is a third faster than what GCC makes of memcpy.
template <size_t kBytes>
JRA_DEVICE void CopyBytes(void* to, const void* from) {
  if constexpr (kBytes % 32 == 0) {
    for (size_t index = 0; index < kBytes / 32; ++index) {
      static_cast<AnyBytes*>(to)[index] = static_cast<const AnyBytes*>(from)[index];
    }
  } else {
    __builtin_memcpy(to, from, kBytes);
  }
}

enum class Intent { kRead, kWrite };

// Most lines lie in another core's cache, and the loops have too few of them in flight by
// themselves.
template <typename T, Intent kIntent>
JRA_DEVICE void FetchAhead(const std::byte* address) {
  constexpr uintptr_t kDistance = 1024, kLine = 64;
  for (uintptr_t line = 0; line < sizeof(T) / kLine; ++line) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(address) + kDistance + line * kLine;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), kIntent == Intent::kWrite);
  }
}

template <typename T>
JRA_DEVICE T LoadData(const std::byte* address) {
  FetchAhead<T, Intent::kRead>(address);
  T value;
  CopyBytes<sizeof(T)>(&value, address);
  return value;
}

template <typename T>
JRA_DEVICE void StoreData(std::byte* address, const T& value) {
  FetchAhead<T, Intent::kWrite>(address);
  CopyBytes<sizeof(T)>(address, &value);
}

// Flags acquire and release by themselves: that is free on x86, and ThreadSanitizer, which does not
// model fences, can follow it.
template <typename T>
JRA_DEVICE T LoadFlag(const T* flag) {
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

template <typename T>
JRA_DEVICE void StoreFlag(T* flag, T value) {
  __atomic_store_n(flag, value, __ATOMIC_RELEASE);
}

JRA_DEVICE uint32_t ExchangeLocal(uint32_t* word, uint32_t value) {
  return __atomic_exchange_n(word, value, __ATOMIC_ACQ_REL);
}

JRA_DEVICE uint32_t PacketPairOffset(uint32_t index) { return index * sizeof(PacketPair); }

JRA_DEVICE PacketPair LoadPackets(const std::byte* address) {
  const auto* pair = reinterpret_cast<const PacketPair*>(address);
  return {LoadFlag(&pair->first), LoadFlag(&pair->second)};
}

JRA_DEVICE void StorePackets(std::byte* address, PacketPair packets) {
  auto* pair = reinterpret_cast<PacketPair*>(address);
  StoreFlag(&pair->first, packets.first);
  StoreFlag(&pair->second, packets.second);
}

JRA_DEVICE void ReleaseWrites() {}
JRA_DEVICE void AcquireWrites() {}
JRA_DEVICE void AcquireFlags() {}
JRA_DEVICE void FenceWrites() {}
JRA_DEVICE void StorePublishingFlag(uint64_t* flag, uint64_t value) { StoreFlag(flag, value); }
JRA_DEVICE uint64_t LoadPublishingFlag(const uint64_t* flag) { return LoadFlag(flag); }

inline uint64_t Clock() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline constexpr uint32_t kPeriodBits = 22;  // 4 ms

// Spins for about a microsecond, then offers the core to the rank that is late, then sleeps.
inline bool Backoff(uint32_t polls) {
  constexpr uint32_t kSpins = 48;
  constexpr uint32_t kYields = 1024;
  if (polls < kSpins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
    return false;
  }
  if (polls < kYields) {
    sched_yield();
    return false;
  }
  std::this_thread::sleep_for(std::chrono::microseconds(polls < 2 * kYields ? 20 : 500));
  return true;
}

// The conversions have no branches, so that loops over them vectorise.
JRA_DEVICE uint32_t Select(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

// The result is in the upper half.
JRA_DEVICE uint32_t RoundToBf16(float value) {
  const uint32_t bits = BitCast<uint32_t>(value);
  return Select(value != value, 0x7fc00000, bits + 0x7fff + (bits >> 16 & 1));
}

JRA_DEVICE uint32_t PackBf16(FloatPair pair) {
  return RoundToBf16(pair.low) >> 16 | (RoundToBf16(pair.high) & 0xffff0000);
}

JRA_DEVICE uint32_t RoundToF16(float value) {
  const uint32_t sign = BitCast<uint32_t>(value) >> 16 & 0x8000;
  const int32_t magnitude = BitCast<int32_t>(value) & 0x7fffffff;
  // In [0.5, 1) a float's last bit weighs 2^-24, as a subnormal half's does: the addition rounds.
  const uint32_t subnormal = BitCast<uint32_t>(BitCast<float>(magnitude) + 0.5f) - 0x3f000000;
  const uint32_t normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const uint32_t finite = Select(magnitude < 0x38800000, subnormal, normal);
  const uint32_t special = Select(magnitude > 0x7f800000, 0x7e00, 0x7c00);
  return sign | Select(magnitude >= 0x47800000, special, finite);
}

JRA_DEVICE uint32_t PackF16(FloatPair pair) {
  return RoundToF16(pair.low) | RoundToF16(pair.high) << 16;
}

JRA_DEVICE float WidenF16(uint32_t half) {
  const int32_t magnitude = half & 0x7fff;
  const uint32_t subnormal = BitCast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  const uint32_t normal = (magnitude << 13) + Select(magnitude >= 0x7c00, 0x70000000, 0x38000000);
  return BitCast<float>((half & 0x8000) << 16 | Select(magnitude < 0x400, subnormal, normal));
}

JRA_DEVICE FloatPair UnpackF16(uint32_t bits) { return {WidenF16(bits), WidenF16(bits >> 16)}; }

template <typename Kernel>
void Run(const void* arguments) {
  Kernel::Run(*static_cast<const typename Kernel::Arguments*>(arguments));
}

#if defined(__x86_64__)
template <typename Kernel>
__attribute__((target("avx2,prfchw"))) void RunWithAvx2(const void* arguments) {
  Kernel::Run(*static_cast<const typename Kernel::Arguments*>(arguments));
}
#endif

template <typename Kernel>
const void* Entry() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return reinterpret_cast<const void*>(&RunWithAvx2<Kernel>);
#endif
  return reinterpret_cast<const void*>(&Run<Kernel>);
}

inline void Call(const void* entry, const void* arguments) {
  reinterpret_cast<void (*)(const void*)>(const_cast<void*>(entry))(arguments);
}

}  // namespace jra::platform
