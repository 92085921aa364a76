// One call of a kernel, as plain data: the boundary between the torch bindings and the kernels.
#pragma once

#include "dtype.h"
#include "rounding.h"
#include "strided.h"
#include "table.h"

namespace dsx {

struct Flat {
  void* data;
  int64_t size;
  Dtype dtype;
};

// `T` is the kind of table: Table for runs, or Period.
template <class T>
struct Job {
  Op op;
  T table;
  Flat buffer;
  Flat packed;       // unused by mask
  uint64_t key = 0;  // of the noise, for round
};

// A job with its operation and element types known to the compiler.
template <Op kOp, class ToType, class FromType>
struct RunsJob {
  static constexpr Op op = kOp;
  using To = ToType;
  using From = FromType;

  Table table;
  To* to;
  const From* from;  // null for mask
  int64_t buffer_size;
  int64_t packed_size;
  uint64_t key;

  DSX_INLINE bool fits() const {
    return table.fits(buffer_size) && (op == Op::Mask || table.kept[table.runs] == packed_size);
  }
  DSX_INLINE Segments segments() const { return segments_of<op>(table, buffer_size); }
  DSX_INLINE int64_t positions() const { return segments().total; }

  // Where a position of a segment is written, and where it is read.
  DSX_INLINE To* target(int64_t position, int64_t shift) const {
    return to + (op == Op::Gather ? position : position + shift);
  }
  DSX_INLINE const From* source(int64_t position, int64_t shift) const {
    return from + (op == Op::Gather ? position + shift : position);
  }
};

template <Op kOp, class ToType, class From>
struct StridedJob {
  static constexpr Op op = kOp;
  using To = ToType;

  Period table;
  To* to;
  const From* from;  // null for mask
  int64_t buffer_size;
  int64_t packed_size;
  uint64_t key;

  DSX_INLINE int64_t positions() const { return op == Op::Mask ? buffer_size : packed_size; }
  DSX_INLINE bool is_unit(int64_t number) const { return number >= 0 && number < table.units; }
  // The buffer's first element, counted from the start of its period.
  DSX_INLINE int64_t origin() const { return element_at(table, place_of(table, 0)); }

  // The job is valid if it fits and, unless it is a mask, its table rises at every entry.
  DSX_INLINE bool fits() const {
    if (!table.is_sane()) return false;
    if (op == Op::Mask) return table.size == table.units;
    const Place last = place_of(table, packed_size > 0 ? packed_size - 1 : 0);
    if (!is_unit(table.entries[place_of(table, 0).entry]) || !is_unit(table.entries[last.entry])) return false;
    if (last.period > buffer_size / (table.units * table.width) + 1) return false;  // before it is multiplied
    return packed_size == 0 || element_at(table, last) - origin() < buffer_size;
  }
};

// The value that a job writes to `target`.
template <class J, class From>
DSX_INLINE typename J::To converted(const J& job, From value, const typename J::To* target) {
  if constexpr (J::op == Op::Round) {
    return round_stochastically<typename J::To>(value, noise_state(job.key, target - job.to));
  } else {
    return convert<typename J::To>(value);
  }
}

namespace detail {

template <class T, Op op, class To, class From>
using Typed = std::conditional_t<std::is_same_v<T, Period>, StridedJob<op, To, From>, RunsJob<op, To, From>>;

template <Op op, class T, class F>
void with_typed_copy(const Job<T>& job, const Flat& to, const Flat& from, const F& f) {
  with_type(to.dtype, [&](auto to_value) {
    with_type(from.dtype, [&](auto from_value) {
      using To = std::decay_t<decltype(to_value)>;  // GCC would make it a reference
      using From = decltype(from_value);
      if constexpr (op != Op::Round || sizeof(To) < sizeof(From)) {
        f(Typed<T, op, To, From>{job.table, static_cast<To*>(to.data), static_cast<const From*>(from.data),
                                 job.buffer.size, job.packed.size, job.key});
      }
    });
  });
}

}  // namespace detail

// Calls `f` with the RunsJob or the StridedJob of `job`.
template <class T, class F>
void with_typed_job(const Job<T>& job, const F& f) {
  switch (job.op) {
    case Op::Mask:
      return with_type(job.buffer.dtype, [&](auto value) {
        using V = decltype(value);
        f(detail::Typed<T, Op::Mask, V, V>{job.table, static_cast<V*>(job.buffer.data), nullptr, job.buffer.size, 0,
                                           0});
      });
    case Op::Gather:
      return detail::with_typed_copy<Op::Gather>(job, job.packed, job.buffer, f);
    case Op::Scatter:
      return detail::with_typed_copy<Op::Scatter>(job, job.buffer, job.packed, f);
    case Op::Round:
      return detail::with_typed_copy<Op::Round>(job, job.buffer, job.packed, f);
  }
}

}  // namespace dsx
