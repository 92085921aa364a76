// Stochastic rounding, bit for bit as in deepspeed_ext/ops/reference.py. Includes no torch header.
#pragma once

#include "dtype.h"

namespace dsx {

// SplitMix64's state for an element of the buffer.
DSX_INLINE uint64_t noise_state(uint64_t key, int64_t element) {
  return key + static_cast<uint64_t>(element) * 0x9E3779B97F4A7C15u;
}

// In [0, 1).
DSX_INLINE float uniform_noise(uint64_t state) {
  state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9u;
  state = (state ^ (state >> 27)) * 0x94D049BB133111EBu;
  return static_cast<float>(static_cast<int32_t>(state >> 40)) * 0x1p-24f;
}

// It has no branch, so that a loop over it can be vectorized.
template <class To>
DSX_INLINE To round_stochastically(float value, uint64_t state) {
  const To nearest = convert<To>(value);
  const float near = widen(nearest);
  // Both have the same sign, and the bits of either format count up with the magnitude.
  const To other{static_cast<uint16_t>(nearest.bits + (bit_cast<uint32_t>(value) < bit_cast<uint32_t>(near) ? -1 : 1))};
  // Where either is not finite the comparison is false, and the nearest stays.
  return {uniform_noise(state) < (value - near) / (widen(other) - near) ? other.bits : nearest.bits};
}

}  // namespace dsx
