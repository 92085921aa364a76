// The element types, and conversions that round to nearest even as torch does. Includes no torch header.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "table.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace dsx {

enum class Dtype { Float32, Float16, BFloat16 };

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// Calls `f` with a value of the type that `dtype` names.
template <class F>
void with_type(Dtype dtype, const F& f) {
  switch (dtype) {
    case Dtype::Float32:
      return f(float{});
    case Dtype::Float16:
      return f(Float16{});
    case Dtype::BFloat16:
      return f(BFloat16{});
  }
}

template <class To, class From>
DSX_INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// value / 2**bits, rounded to nearest even.
DSX_INLINE uint32_t shift_rounded(uint32_t value, int bits) {
  return (value + (1u << (bits - 1)) - 1 + ((value >> bits) & 1)) >> bits;
}

constexpr uint32_t kFloatInf = 0x7f800000;
constexpr uint32_t kHalfRebias = (127 - 15) << 23;

DSX_INLINE float widen(float value) { return value; }

DSX_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

DSX_INLINE float widen(Float16 value) {
#if defined(__CUDA_ARCH__)
  return __half2float(__ushort_as_half(value.bits));
#else
  const uint32_t sign = uint32_t{value.bits & 0x8000u} << 16;
  const uint32_t magnitude = value.bits & 0x7fffu;
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  const uint32_t normal = (magnitude << 13) + kHalfRebias;
  return bit_cast<float>(sign | (magnitude < 0x0400 ? subnormal : magnitude < 0x7c00 ? normal : normal | kFloatInf));
#endif
}

DSX_INLINE BFloat16 to_bfloat16(float value) {
#if defined(__CUDA_ARCH__)
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const uint32_t bits = bit_cast<uint32_t>(value);
  return {static_cast<uint16_t>((bits & 0x7fffffff) > kFloatInf ? 0x7fc0 : shift_rounded(bits, 16))};
#endif
}

DSX_INLINE Float16 to_float16(float value) {
#if defined(__CUDA_ARCH__)
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const uint32_t sign = (bit_cast<uint32_t>(value) >> 16) & 0x8000;
  const uint32_t magnitude = bit_cast<uint32_t>(value) & 0x7fffffff;
  // Floats in [0.5, 1) are 2**-24 apart, as subnormal halves are, so the addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - bit_cast<uint32_t>(0.5f);
  const uint32_t normal = shift_rounded(magnitude - kHalfRebias, 13);
  const uint32_t rounded = magnitude < bit_cast<uint32_t>(0x1p-14f) ? subnormal : normal < 0x7c00 ? normal : 0x7c00;
  return {static_cast<uint16_t>(sign | (magnitude > kFloatInf ? 0x7e00 : rounded))};
#endif
}

template <class To, class From>
DSX_INLINE To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<To, Float16>) {
    return to_float16(widen(value));
  } else if constexpr (std::is_same_v<To, BFloat16>) {
    return to_bfloat16(widen(value));
  } else {
    return widen(value);
  }
}

}  // namespace dsx
