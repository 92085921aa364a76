// One call of a kernel, as plain data: the boundary between the torch bindings and the kernels.
#pragma once

#include "dtype.h"
#include "table.h"

namespace dsx {

struct Flat {
  void* data;
  int64_t size;
  Dtype dtype;
};

struct Job {
  Op op;
  Table table;
  Flat buffer;
  Flat packed;  // unused by mask
};

// A job with its operation and element types known to the compiler.
template <Op kOp, class ToType, class FromType>
struct TypedJob {
  static constexpr Op op = kOp;
  using To = ToType;
  using From = FromType;

  Table table;
  To* to;
  const From* from;  // null for mask
  int64_t buffer_size;
  int64_t packed_size;

  DSX_INLINE bool fits() const {
    return table.fits(buffer_size) && (op == Op::Mask || table.kept[table.runs] == packed_size);
  }
  DSX_INLINE Segments segments() const { return segments_of<op>(table, buffer_size); }

  // Where a position of a segment is written, and where it is read.
  DSX_INLINE To* target(int64_t position, int64_t shift) const {
    return to + (op == Op::Gather ? position : position + shift);
  }
  DSX_INLINE const From* source(int64_t position, int64_t shift) const {
    return from + (op == Op::Gather ? position + shift : position);
  }
};

namespace detail {

template <Op op, class F>
void with_typed_copy(const Job& job, const Flat& to, const Flat& from, const F& f) {
  with_type(to.dtype, [&](auto to_value) {
    with_type(from.dtype, [&](auto from_value) {
      using To = decltype(to_value);
      using From = decltype(from_value);
      f(TypedJob<op, To, From>{job.table, static_cast<To*>(to.data), static_cast<const From*>(from.data),
                               job.buffer.size, job.packed.size});
    });
  });
}

}  // namespace detail

// Calls `f` with the TypedJob of `job`.
template <class F>
void with_typed_job(const Job& job, const F& f) {
  switch (job.op) {
    case Op::Mask:
      return with_type(job.buffer.dtype, [&](auto value) {
        using T = decltype(value);
        f(TypedJob<Op::Mask, T, T>{job.table, static_cast<T*>(job.buffer.data), nullptr, job.buffer.size, 0});
      });
    case Op::Gather:
      return detail::with_typed_copy<Op::Gather>(job, job.packed, job.buffer, f);
    case Op::Scatter:
      return detail::with_typed_copy<Op::Scatter>(job, job.buffer, job.packed, f);
  }
}

}  // namespace dsx
