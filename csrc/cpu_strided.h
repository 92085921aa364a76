// What one CPU thread does with a strided table. Includes no torch header, so that the tests can run it under
// sanitizers.
//
// Wide units are spans, like runs. Units of one element, which are a matrix's columns, move one by one between the
// buffer and a block on the stack, and whole vectors convert that block. Mask needs no branch for them.
#pragma once

#include "cpu_rounding.h"
#include "cpu_span.h"
#include "job.h"

namespace dsx::cpu {

constexpr int64_t kBlockElements = 256;
constexpr int64_t kAheadBytes = 8192;  // far enough to hide the latency of memory

template <Op op, class To, class From>
bool is_valid(const StridedJob<op, To, From>& job) {
  if (!job.fits()) return false;
  bool rises = true;
  for (int64_t i = 0; op != Op::Mask && i < job.table.size; ++i) rises &= job.table.rises_at(i);
  return rises;
}

// The hardware would fetch every line of a row, or give up on the gaps. The address may lie beyond the buffer.
template <int for_writing>
DSX_INLINE void prefetch_ahead(const void* address, int64_t bytes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + bytes), for_writing);
}

template <class T>
DSX_INLINE void pick(T* __restrict to, const T* from, int64_t shift, const int32_t* units, int64_t count, int64_t ahead) {
  for (int64_t i = 0; i < count; ++i) {
    prefetch_ahead<0>(from + (shift + units[i]), ahead);
    to[i] = from[shift + units[i]];
  }
}

template <class T>
DSX_INLINE void put(T* to, const T* __restrict from, int64_t shift, const int32_t* units, int64_t count, int64_t ahead) {
  for (int64_t i = 0; i < count; ++i) {
    prefetch_ahead<1>(to + (shift + units[i]), ahead);
    to[shift + units[i]] = from[i];
  }
}

template <class T>
DSX_INLINE void keep_flagged(T* __restrict values, const int32_t* __restrict flags, int64_t count) {
  using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
  for (int64_t i = 0; i < count; ++i) values[i] = bit_cast<T>(static_cast<Bits>(bit_cast<Bits>(values[i]) & flags[i]));
}

#ifdef __x86_64__
namespace avx2 {

// Returns how many elements it has done, which is all but a last partial vector.
template <class T>
DSX_AVX2 int64_t keep_flagged(T* values, const int32_t* flags, int64_t count) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) {
    __m256i keep = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(flags + i));
    if constexpr (sizeof(T) == 2) {  // the pack interleaves its operands in quarters
      const __m256i high = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(flags + i + 8));
      keep = _mm256_permute4x64_epi64(_mm256_packs_epi32(keep, high), _MM_SHUFFLE(3, 1, 2, 0));
    }
    auto* vector = reinterpret_cast<__m256i*>(values + i);
    prefetch_ahead<1>(vector, kAheadBytes);
    _mm256_storeu_si256(vector, _mm256_and_si256(_mm256_loadu_si256(vector), keep));
  }
  return i;
}

}  // namespace avx2
#endif

// Handles `count` single elements from `place` on, all in one period.
template <Op op, class To, class From>
DSX_INLINE void write_columns(const StridedJob<op, To, From>& job, int64_t position, const Place& place, int64_t count,
                              int64_t origin, int64_t ahead) {
  const int32_t* entries = job.table.entries + place.entry;
  const int64_t shift = place.period * job.table.units - origin;
  if constexpr (op == Op::Mask) {
    int64_t done = 0;
#ifdef __x86_64__
    if (avx2::supported()) done = avx2::keep_flagged(job.to + position, entries, count);
#endif
    keep_flagged(job.to + position + done, entries + done, count - done);
  } else if constexpr (std::is_same_v<To, From>) {
    if constexpr (op == Op::Gather) pick(job.to + position, job.from, shift, entries, count, ahead);
    if constexpr (op == Op::Scatter) put(job.to, job.from + position, shift, entries, count, ahead);
  } else if constexpr (op == Op::Gather) {
    From block[kBlockElements];
    pick(block, job.from, shift, entries, count, ahead);
    copy_span(job.to + position, block, count);
  } else {
    To block[kBlockElements];
    if constexpr (op == Op::Round) {
      round_span(block, job.from + position, count, job.key, shift, entries);
    } else {
      copy_span(block, job.from + position, count);
    }
    put(job.to, block, shift, entries, count, ahead);
  }
}

// Writes the positions [begin, end) of a valid job.
template <Op op, class To, class From>
void run_thread(const StridedJob<op, To, From> job, int64_t begin, int64_t end) {
  const Period& table = job.table;
  const int64_t origin = op == Op::Mask ? 0 : job.origin();
  const int64_t period_bytes = table.units * table.width * (op == Op::Gather ? sizeof(From) : sizeof(To));
  const int64_t ahead = (kAheadBytes + period_bytes - 1) / period_bytes * period_bytes;
  for (Place place = place_of(table, begin); begin < end;) {
    int64_t count = lesser(end - begin, table.width - place.inside);
    if (table.width == 1) {
      count = lesser(end - begin, table.size - place.entry);
      if (!std::is_same_v<To, From>) count = lesser(count, kBlockElements);
      write_columns(job, begin, place, count, origin, ahead);
    } else if constexpr (op == Op::Mask) {
      if (!table.entries[place.entry]) zero_span(job.to + begin, count);
    } else if constexpr (op == Op::Gather) {
      prefetch_ahead<0>(job.from + (element_at(table, place) - origin), ahead);
      copy_span(job.to + begin, job.from + (element_at(table, place) - origin), count);
    } else if constexpr (op == Op::Round) {
      const int64_t element = element_at(table, place) - origin;
      round_span(job.to + element, job.from + begin, count, job.key, element);
    } else {
      prefetch_ahead<1>(job.to + (element_at(table, place) - origin), ahead);
      copy_span(job.to + (element_at(table, place) - origin), job.from + begin, count);
    }
    advance(table, place, table.width == 1 ? Place{0, count, 0} : Place{0, 0, count});
    begin += count;
  }
}

}  // namespace dsx::cpu
