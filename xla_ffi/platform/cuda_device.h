// platform/device.h for NVIDIA GPUs.
#pragma once

#include <cstring>
#include <type_traits>

#define JRA_DEVICE __device__ __forceinline__
#define JRA_LAMBDA
#define JRA_SHARED __shared__
#define JRA_UNROLL _Pragma("unroll")
#define JRA_NO_UNROLL _Pragma("unroll 1")

namespace jra::platform {

template <typename To, typename From>
JRA_DEVICE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <typename T>
JRA_DEVICE T* Global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

template <typename T>
JRA_DEVICE const T& Reread(const T& argument) {
  return argument;
}

JRA_DEVICE uint32_t RecomputeUniform(uint32_t value) { return value; }

JRA_DEVICE uint32_t Recompute(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

JRA_DEVICE uint32_t ThreadIndex() { return threadIdx.x; }
JRA_DEVICE uint32_t ThreadCount() { return blockDim.x; }
JRA_DEVICE uint32_t BlockIndex() { return blockIdx.x; }

JRA_DEVICE float FromLane(float value, uint32_t lane) {
  return __shfl_sync(0xffffffff, value, lane);
}

JRA_DEVICE uint32_t Ballot(bool vote) { return __ballot_sync(0xffffffff, vote); }
JRA_DEVICE uint32_t LowestBit(uint32_t lanes) { return __ffs(lanes) - 1; }
JRA_DEVICE uint32_t Uniform(uint32_t value) { return value; }

JRA_DEVICE void AddShared(uint32_t* word, uint32_t value) { atomicAdd(word, value); }
JRA_DEVICE float RoundedProduct(float a, float b) { return __fmul_rn(a, b); }

JRA_DEVICE void BlockBarrier() { __syncthreads(); }
JRA_DEVICE bool BlockAny(bool vote) { return __syncthreads_or(vote); }

template <typename T>
using Bits = std::conditional_t<
    sizeof(T) == 16, uint4,
    std::conditional_t<sizeof(T) == 8, uint2, std::conditional_t<sizeof(T) == 4, uint32_t, T>>>;

template <typename T>
JRA_DEVICE T LoadData(const std::byte* address) {
  const Bits<T> raw = *Global(reinterpret_cast<const Bits<T>*>(address));
  return BitCast<T>(raw);
}

template <typename T>
JRA_DEVICE void StoreData(std::byte* address, const T& value) {
  *Global(reinterpret_cast<Bits<T>*>(address)) = BitCast<Bits<T>>(value);
}

template <typename T>
JRA_DEVICE T LoadOnce(const std::byte* address) {
  return BitCast<T>(__ldcs(reinterpret_cast<const Bits<T>*>(address)));
}

template <typename T>
JRA_DEVICE void StoreOnce(std::byte* address, const T& value) {
  __stcs(reinterpret_cast<Bits<T>*>(address), BitCast<Bits<T>>(value));
}

JRA_DEVICE uint32_t LoadFlag(const uint32_t* flag) {
  uint32_t value;
  asm volatile("ld.relaxed.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

JRA_DEVICE uint64_t LoadFlag(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

JRA_DEVICE void StoreFlag(uint32_t* flag, uint32_t value) {
  asm volatile("st.relaxed.sys.global.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

JRA_DEVICE void StoreFlag(uint64_t* flag, uint64_t value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

JRA_DEVICE uint32_t ExchangeLocal(uint32_t* word, uint32_t value) {
  return atomicExch(Global(word), value);
}

JRA_DEVICE uint32_t PacketPairOffset(uint32_t index) { return index * sizeof(PacketPair); }

JRA_DEVICE PacketPair LoadPackets(const std::byte* address) {
  PacketPair packets;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(packets.first), "=l"(packets.second)
               : "l"(address)
               : "memory");
  return packets;
}

JRA_DEVICE void StorePackets(std::byte* address, PacketPair packets) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};"
               :
               : "l"(address), "l"(packets.first), "l"(packets.second)
               : "memory");
}

// In PTX a release covers every write that a barrier ordered before it, so the flag's own release
// and acquire do the work, and the other threads need no fence.
JRA_DEVICE void ReleaseWrites() {}
JRA_DEVICE void FenceWrites() { __threadfence_system(); }

JRA_DEVICE void StorePublishingFlag(uint64_t* flag, uint64_t value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(flag), "l"(value) : "memory");
}

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ >= 13
// This fence only drops the L1 cache, which an acquiring load does in every poll.
JRA_DEVICE void AcquireFlags() { asm volatile("fence.acquire.sys;" ::: "memory"); }
JRA_DEVICE void AcquireWrites() { AcquireFlags(); }
JRA_DEVICE uint64_t LoadPublishingFlag(const uint64_t* flag) { return LoadFlag(flag); }
#else
JRA_DEVICE void AcquireFlags() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }
JRA_DEVICE void AcquireWrites() {}

JRA_DEVICE uint64_t LoadPublishingFlag(const uint64_t* flag) {
  uint64_t value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}
#endif

JRA_DEVICE uint64_t Clock() {
  uint64_t nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

inline constexpr uint32_t kPeriodBits = 27;  // 134 ms

JRA_DEVICE bool Backoff(uint32_t polls) { return polls % 1024 == 0; }

JRA_DEVICE uint32_t PackBf16(FloatPair pair) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(pair.high), "f"(pair.low));
  return bits;
}

JRA_DEVICE uint32_t PackF16(FloatPair pair) {
  uint32_t bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(pair.high), "f"(pair.low));
  return bits;
}

JRA_DEVICE FloatPair UnpackF16(uint32_t bits) {
  FloatPair pair;
  asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
      : "=f"(pair.low), "=f"(pair.high)
      : "r"(bits));
  return pair;
}

template <typename Kernel>
__global__ __launch_bounds__(kMaxThreads, 1) void Run(const __grid_constant__
                                                      typename Kernel::Arguments arguments) {
  Kernel::Run(arguments);
}

template <typename Kernel>
const void* Entry() {
  return reinterpret_cast<const void*>(&Run<Kernel>);
}

}  // namespace jra::platform
