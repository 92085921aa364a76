// Run tables as the kernels see them. Shared by the CPU and CUDA kernels; includes no torch header.
//
// Note [Segments]
// Every kernel works on a list of *segments* of the flat buffer: the runs for gather and scatter, the gaps for mask.
// Laid end to end, the segments number their elements 0 to total - 1. Threads share out these *positions*, so the
// load is even whatever the lengths. Position p of a segment is element p + shift of the buffer and, in a run,
// element p of the packed tensor. The layout of the table is in Note [Totals], deepspeed_ext/ops/table.py.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define DSX_INLINE __host__ __device__ __forceinline__
#else
#define DSX_INLINE inline __attribute__((always_inline))
#endif

namespace dsx {

// Round is a scatter from float to a narrower type that rounds stochastically.
enum class Op { Mask, Gather, Scatter, Round };

DSX_INLINE constexpr int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

// Elements from `address` up to the next multiple of `width` elements.
template <int width, class T>
DSX_INLINE int64_t to_boundary(const T* address) {
  return (0 - reinterpret_cast<uintptr_t>(address) / sizeof(T)) % width;
}

struct Table {
  const int64_t* kept;     // kept[i]: elements in the first i runs
  const int64_t* skipped;  // skipped[i]: elements in the first i gaps
  int64_t runs;            // both arrays have runs + 1 entries

  // The table is valid if it fits, and rises at every run.
  DSX_INLINE bool fits(int64_t buffer_size) const {
    return kept[0] == 0 && skipped[0] == 0 && kept[runs] >= 0 && kept[runs] <= buffer_size &&
           skipped[runs] <= buffer_size - kept[runs];
  }
  DSX_INLINE bool rises_at(int64_t run) const {
    return (kept[run] <= kept[run + 1]) & (skipped[run] <= skipped[run + 1]);
  }
};

struct Segment {
  int64_t begin, end, shift;
};

struct Segments {
  const int64_t* begins;
  const int64_t* shifts;
  int64_t count;
  int64_t total;

  DSX_INLINE Segment operator[](int64_t i) const {
    return {begins[i], i + 1 < count ? begins[i + 1] : total, shifts[i]};
  }

  // The segment that holds `position`, which is `from` or a later one. Doubling the stride first makes the cost
  // logarithmic in the distance covered and not in the size of the table.
  DSX_INLINE int64_t find(int64_t position, int64_t from) const {
    int64_t stride = 1;
    for (; from + stride < count && begins[from + stride] <= position; stride *= 2) from += stride;
    for (stride /= 2; stride > 0; stride /= 2) {
      if (from + stride < count && begins[from + stride] <= position) from += stride;
    }
    return from;
  }
};

template <Op op>
DSX_INLINE Segments segments_of(const Table& table, int64_t buffer_size) {
  const int64_t kept = table.kept[table.runs];
  if constexpr (op == Op::Mask) {
    return {table.skipped, table.kept, table.runs + 1, buffer_size - kept};
  } else {
    return {table.kept, table.skipped + 1, table.runs, kept};
  }
}

}  // namespace dsx
