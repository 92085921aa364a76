// Stochastic rounding of many elements. The compiler vectorizes one loop for each instruction set.
#pragma once

#include "cpu_span.h"
#include "rounding.h"

namespace dsx::cpu {

template <class To>
DSX_INLINE void round_each(To* __restrict to, const float* __restrict from, int64_t count, uint64_t state,
                           const int32_t* __restrict units) {
  if (units) {
    for (int64_t i = 0; i < count; ++i) to[i].bits = round_stochastically<To>(from[i], noise_state(state, units[i])).bits;
  } else {
    for (int64_t i = 0; i < count; ++i) to[i].bits = round_stochastically<To>(from[i], noise_state(state, i)).bits;
  }
}

#ifdef __x86_64__
template <class To>
DSX_AVX2 void round_avx2(To* to, const float* from, int64_t count, uint64_t state, const int32_t* units) {
  round_each(to, from, count, state, units);
}

// AVX-512 can multiply 64-bit numbers, which is most of the work.
template <class To>
__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl"))) void round_avx512(To* to, const float* from, int64_t count,
                                                                                uint64_t state, const int32_t* units) {
  round_each(to, from, count, state, units);
}
#endif

// Element i gets the noise of the buffer's element `first + units[i]`, or without units that of `first + i`.
template <class To>
void round_span(To* to, const float* from, int64_t count, uint64_t key, int64_t first, const int32_t* units = nullptr) {
  const uint64_t state = noise_state(key, first);
#ifdef __x86_64__
  // Every processor that has these two has the other two as well.
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw")) {
    return round_avx512(to, from, count, state, units);
  }
  if (avx2::supported()) return round_avx2(to, from, count, state, units);
#endif
  round_each(to, from, count, state, units);
}

}  // namespace dsx::cpu
