// platform/device.h for AMD GPUs. docs/amd.md gives the memory-model rules behind it.
#pragma once

#include <hip/hip_runtime.h>

#define JRA_DEVICE __device__ __forceinline__
#define JRA_LAMBDA __attribute__((always_inline))
#define JRA_SHARED __shared__
#define JRA_UNROLL _Pragma("unroll")
// A vectorised loop over the bytes of a unaligned word would spill.
#define JRA_NO_UNROLL _Pragma("clang loop unroll(disable) vectorize(disable) interleave(disable)")

namespace jra::platform {

template <typename To, typename From>
JRA_DEVICE To BitCast(const From& from) {
  return __builtin_bit_cast(To, from);
}

// A pointer whose address space the compiler cannot infer would get slow flat_ instructions.
template <typename T>
JRA_DEVICE auto* Global(T* pointer) {
  return (__attribute__((address_space(1))) T*)pointer;
}

// Clang loads all arguments at the kernel's start and spills those that do not fit.
template <typename T>
JRA_DEVICE const T& Reread(const T& argument) {
  auto* constant = (const __attribute__((address_space(4))) T*)&argument;
  asm volatile("" : "+s"(constant));
  return *(const T*)constant;
}

JRA_DEVICE uint32_t Recompute(uint32_t value) {
  asm volatile("" : "+v"(value));
  return value;
}

JRA_DEVICE uint32_t RecomputeUniform(uint32_t value) {
  asm volatile("" : "+s"(value));
  return value;
}

// The fused form adds 64 bits. Its idle half may be any register, even one that a load has to fill.
JRA_DEVICE uint32_t Unfused(uint32_t product) {
  asm("" : "+v"(product));
  return product;
}

// Loads and stores share one counter. After a branch the compiler has lost count, and its wait for
// an earlier load is also one for every access since. It understands this wait, unlike assembly.
JRA_DEVICE void AwaitLoads() {
  constexpr int kOnlyVmcnt = 0x0f70;
  __builtin_amdgcn_s_waitcnt(kOnlyVmcnt);
}

JRA_DEVICE uint32_t ThreadIndex() { return __builtin_amdgcn_workitem_id_x(); }
// In a vector register, or its multiples would fill the scalar ones.
JRA_DEVICE uint32_t ThreadCount() {
  uint32_t count = __builtin_amdgcn_workgroup_size_x();
  asm("" : "+v"(count));
  return count;
}

JRA_DEVICE uint32_t BlockIndex() { return __builtin_amdgcn_workgroup_id_x(); }

JRA_DEVICE float FromLane(float value, uint32_t lane) {
  return BitCast<float>(__builtin_amdgcn_ds_bpermute(lane * 4, BitCast<int>(value)));
}

JRA_DEVICE uint64_t Ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
JRA_DEVICE uint32_t LowestBit(uint64_t lanes) { return __builtin_ctzll(lanes); }
JRA_DEVICE uint32_t Uniform(uint32_t value) { return __builtin_amdgcn_readfirstlane(value); }

JRA_DEVICE void AddShared(uint32_t* word, uint32_t value) {
  __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

JRA_DEVICE float RoundedProduct(float a, float b) {
  return BitCast<float>(Unfused(BitCast<uint32_t>(a * b)));
}

JRA_DEVICE void BlockBarrier() { __syncthreads(); }

JRA_DEVICE bool BlockAny(bool vote) {
  __shared__ uint32_t votes[kMaxThreads / kWaveSize];
  const uint32_t lane = ThreadIndex() % kWaveSize;
  votes[ThreadIndex() / kWaveSize] = Ballot(vote) != 0;
  BlockBarrier();
  const bool any =
      __builtin_amdgcn_ballot_w64(lane < ThreadCount() / kWaveSize && votes[lane]) != 0;
  BlockBarrier();  // The next vote reuses the array.
  return any;
}

template <size_t kBytes>
struct Bits {
  typedef uint32_t Type __attribute__((ext_vector_type(kBytes / 4)));
};
template <>
struct Bits<4> {
  using Type = uint32_t;
};
template <>
struct Bits<1> {
  using Type = uint8_t;
};
template <>
struct Bits<2> {
  using Type = uint16_t;
};

template <typename T>
JRA_DEVICE T LoadData(const std::byte* address) {
  using Raw = typename Bits<sizeof(T)>::Type;
  const Raw raw = *Global(reinterpret_cast<const Raw*>(address));
  return BitCast<T>(raw);
}

template <typename T>
JRA_DEVICE void StoreData(std::byte* address, const T& value) {
  using Raw = typename Bits<sizeof(T)>::Type;
  *Global(reinterpret_cast<Raw*>(address)) = BitCast<Raw>(value);
}

JRA_DEVICE void StartLoads() { __builtin_amdgcn_sched_barrier(0); }

template <typename T>
JRA_DEVICE void UseFromHere(T& loaded) {
  auto raw = BitCast<typename Bits<sizeof(T)>::Type>(loaded);
  StartLoads();
  asm volatile("" : "+v"(raw)::"memory");
  loaded = BitCast<T>(raw);
}

template <typename T>
JRA_DEVICE T LoadFlag(const T* flag) {
  // Epochs. With an address that it takes to differ by lane, Clang keeps them and all that follows
  // from them in vector registers. There are too few scalar ones.
  if constexpr (sizeof(T) == 4) flag += Recompute(0);
  return __hip_atomic_load(Global(flag), __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

// The compiler would reuse the register of an unused half, and wait for the load to do so.
JRA_DEVICE uint32_t LoadLowHalf(const uint64_t* flag) {
  return LoadFlag(reinterpret_cast<const uint32_t*>(flag));
}

template <typename T>
JRA_DEVICE void StoreFlag(T* flag, T value) {
  __hip_atomic_store(Global(flag), value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

JRA_DEVICE uint32_t ExchangeLocal(uint32_t* word, uint32_t value) {
  return __hip_atomic_exchange(Global(word), value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

// A pair takes two 8-byte instructions. Its halves lie a wave's width apart, so that each
// instruction covers whole lines: nothing merges partial writes to uncached memory.
JRA_DEVICE uint32_t PacketPairOffset(uint32_t index) {
  return (index + index / kWaveSize * kWaveSize) * sizeof(uint64_t);
}

JRA_DEVICE PacketPair LoadPackets(const std::byte* address) {
  const auto* first = reinterpret_cast<const uint64_t*>(address);
  return {LoadFlag(first), LoadFlag(first + kWaveSize)};
}

JRA_DEVICE void StorePackets(std::byte* address, PacketPair packets) {
  auto* first = reinterpret_cast<uint64_t*>(address);
  StoreFlag(first, packets.first);
  StoreFlag(first + kWaveSize, packets.second);
}

// A barrier does not wait for other waves' stores, so each waits until its own have reached the L2
// cache. One write-back after the barrier then covers the whole block.
JRA_DEVICE void ReleaseWrites() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
}

// The wait is spelled out because Clang 20 and 22 can drop the one that belongs after the
// write-back (LLVM issue 178316).
JRA_DEVICE void FenceWrites() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
}

JRA_DEVICE void StorePublishingFlag(uint64_t* flag, uint64_t value) {
  FenceWrites();
  StoreFlag(flag, value);
}

JRA_DEVICE uint64_t LoadPublishingFlag(const uint64_t* flag) { return LoadFlag(flag); }

// The wait holds the barrier back until the invalidation has finished for the other waves too.
JRA_DEVICE void AcquireWrites() {
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "");
  asm volatile("s_waitcnt vmcnt(0)" ::: "memory");
}

JRA_DEVICE void AcquireFlags() { AcquireWrites(); }

// The counter behind wall_clock64(), which ticks at hipDeviceAttributeWallClockRate.
JRA_DEVICE uint64_t Clock() { return __builtin_amdgcn_s_memrealtime(); }
inline constexpr uint32_t kPeriodBits = 23;  // 84 ms at 100 MHz
JRA_DEVICE bool Backoff(uint32_t polls) { return polls % 256 == 0; }

template <typename Half>
JRA_DEVICE uint32_t PackHalves(FloatPair pair) {
  return BitCast<uint16_t>(static_cast<Half>(pair.low)) |
         uint32_t{BitCast<uint16_t>(static_cast<Half>(pair.high))} << 16;
}

JRA_DEVICE uint32_t PackBf16(FloatPair pair) { return PackHalves<__bf16>(pair); }
JRA_DEVICE uint32_t PackF16(FloatPair pair) { return PackHalves<_Float16>(pair); }

JRA_DEVICE FloatPair UnpackF16(uint32_t bits) {
  return {BitCast<_Float16>(static_cast<uint16_t>(bits)),
          BitCast<_Float16>(static_cast<uint16_t>(bits >> 16))};
}

// The parameter is read where it lies: through its name, Reread would make Clang copy it to
// scratch.
template <typename Kernel>
__global__ __launch_bounds__(kMaxThreads) void Run(const typename Kernel::Arguments) {
  Kernel::Run(*(const typename Kernel::Arguments*)__builtin_amdgcn_kernarg_segment_ptr());
}

template <typename Kernel>
const void* Entry() {
  return reinterpret_cast<const void*>(&Run<Kernel>);
}

}  // namespace jra::platform
