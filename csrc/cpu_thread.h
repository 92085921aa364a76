// What one CPU thread does. Includes no torch header, so that the tests can run it under sanitizers.
#pragma once

#include "cpu_rounding.h"
#include "cpu_span.h"
#include "job.h"

namespace dsx::cpu {

constexpr int64_t kStreamingBytes = 8 << 20;  // see Note [Streaming stores]
constexpr int kPrefetchSegments = 8;
constexpr int kPrefetchBytes = 4 * kLineBytes;  // from there on, the hardware has seen the pattern

template <class J>
bool is_valid(const J& job) {
  bool rises = true;
  for (int64_t run = 0; run < job.table.runs; ++run) rises &= job.table.rises_at(run);
  return rises && job.fits();
}

template <class J>
bool should_stream(const J& job) {
  return can_stream() && job.segments().total >= kStreamingBytes / int64_t{sizeof(typename J::To)};
}

template <class J>
DSX_INLINE void write_cached(const J& job, const Segment& span) {
  if (span.begin == span.end) return;
  if constexpr (J::op == Op::Mask) {
    zero_span(job.target(span.begin, span.shift), span.end - span.begin);
  } else if constexpr (J::op == Op::Round) {
    round_span(job.target(span.begin, span.shift), job.source(span.begin, span.shift), span.end - span.begin, job.key,
               span.begin + span.shift);
  } else {
    copy_span(job.target(span.begin, span.shift), job.source(span.begin, span.shift), span.end - span.begin);
  }
}

// Streams the whole cache lines of the span; the partial ones at its ends go through the cache.
template <class J>
DSX_INLINE void write_streaming(const J& job, const Segment& span) {
  constexpr int line = kLineBytes / sizeof(typename J::To);
  const int64_t first = lesser(span.begin + to_boundary<line>(job.target(span.begin, span.shift)), span.end);
  const int64_t count = (span.end - first) / line * line;
  write_cached(job, {span.begin, first, span.shift});
  if constexpr (J::op == Op::Mask) {
    stream_zero(job.target(first, span.shift), count);
  } else {
    stream_copy(job.target(first, span.shift), job.source(first, span.shift), count);
  }
  write_cached(job, {first + count, span.end, span.shift});
}

DSX_INLINE void prefetch_head(const void* begin, const void* end) {
  const char* bytes = static_cast<const char*>(begin);
  const int64_t size = lesser(static_cast<const char*>(end) - bytes, kPrefetchBytes);
  for (int64_t offset = 0; offset < size; offset += kLineBytes) __builtin_prefetch(bytes + offset);
}

// The hardware cannot guess where the next segment lies. Lines that will be streamed must stay out of the cache.
template <class J>
DSX_INLINE void prefetch(const J& job, const Segment& segment, bool streaming) {
  const auto* begin = job.target(segment.begin, segment.shift);
  const auto* end = job.target(segment.end, segment.shift);
  if constexpr (J::op == Op::Gather) {
    prefetch_head(job.source(segment.begin, segment.shift), job.source(segment.end, segment.shift));
  } else if (!streaming) {
    prefetch_head(begin, end);
  }
  if (streaming) {
    if (reinterpret_cast<uintptr_t>(begin) % kLineBytes != 0) __builtin_prefetch(begin);
    if (reinterpret_cast<uintptr_t>(end) % kLineBytes != 0) __builtin_prefetch(end);
  }
}

// Writes the positions [begin, end) of a valid job; see Note [Segments].
template <class J>
void run_thread(const J job, int64_t begin, int64_t end, bool streaming) {
  const Segments segments = job.segments();
  for (int64_t i = segments.find(begin, 0); begin < end; ++i) {
    if (i + kPrefetchSegments < segments.count) prefetch(job, segments[i + kPrefetchSegments], streaming);
    const Segment span{begin, lesser(segments[i].end, end), segments[i].shift};
    if (streaming && J::op != Op::Round) {  // rounding is bound by its arithmetic
      write_streaming(job, span);
    } else {
      write_cached(job, span);
    }
    begin = span.end;
  }
  if (streaming) finish_streaming();
}

}  // namespace dsx::cpu
