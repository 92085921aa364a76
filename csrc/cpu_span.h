// Zeroing and copying of one contiguous span, converting on the way.
//
// The instruction set is chosen at run time and not by -march=native: a build cache or a wheel is often shared by
// machines with different processors. Without AVX2, plain loops are left for the compiler to vectorize.
//
// Note [Streaming stores]
// An ordinary store first reads its cache line from memory. A job too large to stay in the cache gains nothing from
// that, so it writes whole lines with streaming stores, which skip the read. They are weakly ordered: a thread calls
// finish_streaming before it hands its work over.
#pragma once

#include "dtype.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace dsx::cpu {

constexpr int kLineBytes = 64;

#ifdef __x86_64__
#define DSX_AVX2 __attribute__((target("avx2,f16c")))

namespace avx2 {

template <class T>
constexpr int kLanes = sizeof(__m256i) / sizeof(T);

// Every processor with AVX2 has F16C, which older compilers cannot ask for.
inline bool supported() { return __builtin_cpu_supports("avx2"); }

DSX_AVX2 inline __m256 load_floats(const float* from) { return _mm256_loadu_ps(from); }

DSX_AVX2 inline __m256 load_floats(const Float16* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

DSX_AVX2 inline __m256 load_floats(const BFloat16* from) {
  const __m256i bits = _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  return _mm256_castsi256_ps(_mm256_slli_epi32(bits, 16));
}

// to_bfloat16 of each lane, in the low half of the lane.
DSX_AVX2 inline __m256i bfloat16_lanes(__m256 values) {
  const __m256i bits = _mm256_castps_si256(values);
  const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
  const __m256i biased = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
  const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
  return _mm256_blendv_epi8(_mm256_srli_epi32(biased, 16), _mm256_set1_epi32(0x7fc0), is_nan);
}

// The next kLanes<To> elements, converted.
template <class To, class From>
DSX_AVX2 inline __m256i load_as(const From* from) {
  if constexpr (std::is_same_v<To, From>) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  } else if constexpr (std::is_same_v<To, float>) {
    return _mm256_castps_si256(load_floats(from));
  } else if constexpr (std::is_same_v<To, Float16>) {
    return _mm256_set_m128i(_mm256_cvtps_ph(load_floats(from + 8), _MM_FROUND_TO_NEAREST_INT),
                            _mm256_cvtps_ph(load_floats(from), _MM_FROUND_TO_NEAREST_INT));
  } else {
    // The pack interleaves its operands in quarters.
    const __m256i low = bfloat16_lanes(load_floats(from)), high = bfloat16_lanes(load_floats(from + 8));
    return _mm256_permute4x64_epi64(_mm256_packus_epi32(low, high), _MM_SHUFFLE(3, 1, 2, 0));
  }
}

// Needs at least one vector: the last one overlaps the one before it, in place of a scalar tail.
template <class To, class From>
DSX_AVX2 void convert_span(To* to, const From* from, int64_t count) {
  const int64_t last = count - kLanes<To>;
  for (int64_t i = 0; i < last; i += kLanes<To>) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i), load_as<To>(from + i));
  }
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + last), load_as<To>(from + last));
}

template <class To, class From>
DSX_AVX2 void stream_copy(To* to, const From* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<To>) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + i), load_as<To>(from + i));
  }
}

template <class To>
DSX_AVX2 void stream_zero(To* to, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes<To>) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + i), _mm256_setzero_si256());
  }
}

}  // namespace avx2

inline bool can_stream() { return avx2::supported(); }
inline void finish_streaming() { _mm_sfence(); }

// These two take whole, aligned cache lines.
using avx2::stream_copy;
using avx2::stream_zero;
#endif

template <class To>
void zero_span(To* to, int64_t count) {
  memset(to, 0, count * sizeof(To));
}

template <class To, class From>
void copy_span(To* __restrict to, const From* __restrict from, int64_t count) {
  if constexpr (std::is_same_v<To, From>) {
    memcpy(to, from, count * sizeof(To));
  } else {
#ifdef __x86_64__
    if (count >= avx2::kLanes<To> && avx2::supported()) return avx2::convert_span(to, from, count);
#endif
    for (int64_t i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
  }
}

#ifndef __x86_64__
inline bool can_stream() { return false; }
inline void finish_streaming() {}

template <class To>
void stream_zero(To* to, int64_t count) {
  zero_span(to, count);
}

template <class To, class From>
void stream_copy(To* to, const From* from, int64_t count) {
  copy_span(to, from, count);
}
#endif

}  // namespace dsx::cpu
