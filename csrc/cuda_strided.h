// What one CUDA thread does with a strided table. It is plain C++, so that the tests can run it on the host.
//
// The threads of the grid take adjacent positions, so a warp's access to the packed tensor is contiguous, and its
// access to the buffer touches each sector once. Only a thread's first position costs divisions.
#pragma once

#include "cuda_thread.h"

namespace dsx::cuda {

template <Op op, class To, class From>
int blocks_for(const StridedJob<op, To, From>& job) {
  return static_cast<int>(lesser(1 + job.positions() / (kSlotsPerThread * kBlockThreads), kMaxBlocks));
}

// Returns false if this thread finds the table invalid. The others run on meanwhile, so each bounds what it touches.
template <Op op, class To, class From>
DSX_INLINE bool run_thread(const StridedJob<op, To, From>& job, const Thread& thread) {
  if (!job.fits()) return false;
  const Period& table = job.table;
  const int64_t start = thread.block * thread.block_threads + thread.index;
  const int64_t stride = thread.blocks * thread.block_threads;
  for (int64_t i = start; op != Op::Mask && i < table.size; i += stride) {
    if (!table.rises_at(i)) return false;
  }

  const int64_t origin = op == Op::Mask ? 0 : job.origin();
  const Place step = place_of(table, stride - table.first);
  Place place = place_of(table, start);
  for (int64_t position = start; position < job.positions(); position += stride, advance(table, place, step)) {
    if constexpr (op == Op::Mask) {
      if (!table.entries[place.entry]) job.to[position] = {};
    } else {
      if (!job.is_unit(table.entries[place.entry])) return false;
      const int64_t element = element_at(table, place) - origin;
      if (element < 0 || element >= job.buffer_size) return false;
      To* target = job.to + (op == Op::Gather ? position : element);
      *target = converted(job, job.from[op == Op::Gather ? element : position], target);
    }
  }
  return true;
}

}  // namespace dsx::cuda
