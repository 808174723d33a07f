// Converts rows of float16 with the CPU's own instructions, which compilers do not use in loops.
// The bits are those of WidenF16 and RoundToF16, which take what is left over.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "platform/device.h"

namespace jra::platform {

#if defined(__x86_64__)
// These two return how many values they have converted.
__attribute__((target("avx,f16c"))) inline size_t WidenWithF16c(const std::byte* from, float* to,
                                                                size_t count) {
  size_t done = 0;
  for (; done + 8 <= count; done += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + 2 * done));
    _mm256_storeu_ps(to + done, _mm256_cvtph_ps(halves));
  }
  return done;
}

__attribute__((target("avx,f16c"))) inline size_t RoundWithF16c(const float* from, std::byte* to,
                                                                size_t count) {
  const __m256 payload = _mm256_castsi256_ps(_mm256_set1_epi32(0x003fffff));
  size_t done = 0;
  for (; done + 8 <= count; done += 8) {
    const __m256 values = _mm256_loadu_ps(from + done);
    const __m256 nans = _mm256_cmp_ps(values, values, _CMP_UNORD_Q);
    // Without its payload, a quiet NaN stays one.
    const __m256 plain = _mm256_andnot_ps(_mm256_and_ps(nans, payload), values);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 2 * done),
                     _mm256_cvtps_ph(plain, _MM_FROUND_TO_NEAREST_INT));
  }
  return done;
}

// Older Clangs cannot ask for it by name, and every CPU with AVX2 has it.
inline bool HasF16c() { return __builtin_cpu_supports("avx2"); }
#endif

JRA_DEVICE void WidenF16s(const std::byte* from, float* to, size_t count) {
  size_t done = 0;
#if defined(__x86_64__)
  if (HasF16c()) done = WidenWithF16c(from, to, count);
#endif
  for (; done < count; ++done) to[done] = WidenF16(LoadData<uint16_t>(from + 2 * done));
}

// `from` holds results of arithmetic, so no signalling NaN.
JRA_DEVICE void RoundToF16s(const float* from, std::byte* to, size_t count) {
  size_t done = 0;
#if defined(__x86_64__)
  if (HasF16c()) done = RoundWithF16c(from, to, count);
#endif
  for (; done < count; ++done)
    StoreData(to + 2 * done, static_cast<uint16_t>(RoundToF16(from[done])));
}

}  // namespace jra::platform
