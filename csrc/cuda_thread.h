// What one CUDA thread does. It is plain C++, so that the tests can run it on the host over a simulated grid.
//
// Note [Slots]
// The positions (see Note [Segments]) are cut into *slots* of one vector each. A block takes a contiguous share of
// the slots and its threads interleave within it, so a warp touches adjacent memory. A segment can start anywhere,
// so a slot seldom lines up with an aligned vector of the target. Each cut inside a segment therefore moves up to
// the next aligned address: a slot then stores one whole vector, and only the two ends of a segment go element by
// element. The load is a vector too where the source is aligned like the target.
#pragma once

#include "job.h"

namespace dsx::cuda {

constexpr int kAccessBytes = 16;
constexpr int kBlockThreads = 256;
constexpr int kSlotsPerThread = 8;  // spreads the cost of a thread's first search
constexpr int kMaxBlocks = 8192;    // several waves on the largest GPUs

struct Thread {
  int64_t block, blocks;
  int64_t index, block_threads;
};

// Elements in a vector: one access of the narrower type, which makes two of a wider one.
template <class J>
constexpr int kWidth = kAccessBytes / lesser(sizeof(typename J::To), sizeof(typename J::From));

template <class T, int width>
struct alignas(kAccessBytes) Vector {
  T lanes[width];
};

DSX_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The table is on the device, so for mask the host knows only a bound. Even an empty job checks its table.
template <class J>
int blocks_for(const J& job) {
  const int64_t positions = J::op == Op::Mask ? job.buffer_size : job.packed_size;
  return static_cast<int>(lesser(1 + positions / (kWidth<J> * kSlotsPerThread * kBlockThreads), kMaxBlocks));
}

template <class J>
DSX_INLINE void write_element(const J& job, int64_t position, int64_t shift) {
  if constexpr (J::op == Op::Mask) {
    *job.target(position, shift) = {};
  } else {
    *job.target(position, shift) = converted(job, *job.source(position, shift), job.target(position, shift));
  }
}

template <class J>
DSX_INLINE void write_vector(const J& job, int64_t position, int64_t shift) {
  constexpr int width = kWidth<J>;
  Vector<typename J::To, width> out{};
  if constexpr (J::op != Op::Mask) {
    const auto* source = job.source(position, shift);
    Vector<typename J::From, width> in;
    if (reinterpret_cast<uintptr_t>(source) % kAccessBytes == 0) {
      in = *reinterpret_cast<const decltype(in)*>(source);
    } else {
      for (int lane = 0; lane < width; ++lane) in.lanes[lane] = source[lane];
    }
    for (int lane = 0; lane < width; ++lane) {
      out.lanes[lane] = converted(job, in.lanes[lane], job.target(position, shift) + lane);
    }
  }
  *reinterpret_cast<decltype(out)*>(job.target(position, shift)) = out;
}

// Writes the part of `segment` that belongs to the slot [begin, end).
template <class J>
DSX_INLINE void write_part(const J& job, const Segment& segment, int64_t begin, int64_t end) {
  constexpr int width = kWidth<J>;
  const auto moved_up = [&](int64_t cut) {
    return cut >= segment.end ? segment.end
                              : lesser(cut + to_boundary<width>(job.target(cut, segment.shift)), segment.end);
  };
  int64_t position = begin <= segment.begin ? segment.begin : moved_up(begin);
  const int64_t stop = moved_up(end);
  while (position < stop) {
    if (stop - position >= width && to_boundary<width>(job.target(position, segment.shift)) == 0) {
      write_vector(job, position, segment.shift);
      position += width;
    } else {
      write_element(job, position++, segment.shift);
    }
  }
}

// Returns false if this thread finds the table invalid; some thread of the grid does for any invalid table. The
// others run on meanwhile, so each one bounds every segment before it writes to it.
template <class J>
DSX_INLINE bool run_thread(const J& job, const Thread& thread) {
  if (!job.fits()) return false;
  for (int64_t run = thread.block * thread.block_threads + thread.index; run < job.table.runs;
       run += thread.blocks * thread.block_threads) {
    if (!job.table.rises_at(run)) return false;
  }

  constexpr int width = kWidth<J>;
  const Segments segments = job.segments();
  const int64_t stride = thread.block_threads * width;
  const int64_t share = ceil_div(segments.total, thread.blocks * stride) * stride;
  const int64_t share_end = lesser((thread.block + 1) * share, segments.total);

  int64_t current = 0;
  for (int64_t begin = thread.block * share + thread.index * width; begin < share_end; begin += stride) {
    const int64_t end = lesser(begin + width, share_end);
    for (current = segments.find(begin, current);; ++current) {
      const Segment segment = segments[current];
      if (segment.begin < 0 || segment.end < segment.begin || segment.end > segments.total || segment.shift < 0 ||
          segment.shift > job.buffer_size - segment.end) {
        return false;
      }
      write_part(job, segment, begin, end);
      if (segment.end >= end) break;
    }
  }
  return true;
}

}  // namespace dsx::cuda
