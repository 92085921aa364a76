// From tensors to a Job, through torch's stable ABI. The schemas are in deepspeed_ext/ops/library.py.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include "job.h"

namespace dsx {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

inline Dtype dtype_of(const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  if (type == ScalarType::Float) return Dtype::Float32;
  if (type == ScalarType::Half) return Dtype::Float16;
  STD_TORCH_CHECK(type == ScalarType::BFloat16, "the compiled kernels take float32, float16 and bfloat16");
  return Dtype::BFloat16;
}

inline Flat flat_of(const Tensor& tensor, const Tensor& table, bool written) {
  STD_TORCH_CHECK(tensor.dim() == 1 && tensor.is_contiguous(), "tensors must be one-dimensional and contiguous");
  STD_TORCH_CHECK(tensor.device() == table.device(), "the tensors and the table must be on one device");
  void* data = written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  STD_TORCH_CHECK(data != nullptr || tensor.numel() == 0, "the storage of a tensor has been freed");
  STD_TORCH_CHECK(reinterpret_cast<uintptr_t>(data) % tensor.element_size() == 0, "a tensor is misaligned");
  return {data, tensor.numel(), dtype_of(tensor)};
}

inline Table table_of(const Tensor& totals) {
  STD_TORCH_CHECK(totals.scalar_type() == ScalarType::Long && totals.dim() == 2 && totals.size(0) == 2 &&
                      totals.size(1) > 0 && totals.is_contiguous(),
                  "the run table must be a contiguous int64 tensor of shape (2, runs + 1)");
  const auto* data = static_cast<const int64_t*>(totals.const_data_ptr());
  return {data, data + totals.size(1), totals.size(1) - 1};
}

inline Period period_of(const Tensor& entries, int64_t units, int64_t width, int64_t first) {
  STD_TORCH_CHECK(entries.scalar_type() == ScalarType::Int && entries.dim() == 1 && entries.is_contiguous(),
                  "the strided table must be a contiguous int32 vector");
  return {static_cast<const int32_t*>(entries.const_data_ptr()), entries.numel(), units, width, first};
}

inline void check_apart(const Tensor& written, const Tensor& read) {
  const auto begin = [](const Tensor& t) { return reinterpret_cast<uintptr_t>(t.const_data_ptr()); };
  const auto end = [&](const Tensor& t) { return begin(t) + t.numel() * t.element_size(); };
  STD_TORCH_CHECK(end(written) <= begin(read) || end(read) <= begin(written), "the tensors must not overlap");
}

// The ops of a back end. `Backend::run` runs a job on the device of a tensor.
template <class Backend>
struct Ops {
  static void mask(const Tensor& buffer, const Tensor& totals) { run_mask(buffer, totals, table_of(totals)); }

  static void gather(const Tensor& buffer, const Tensor& totals, const Tensor& packed) {
    run_copy(Op::Gather, buffer, totals, table_of(totals), packed);
  }

  static void scatter(const Tensor& packed, const Tensor& totals, const Tensor& buffer) {
    run_copy(Op::Scatter, buffer, totals, table_of(totals), packed);
  }

  static void round(const Tensor& packed, const Tensor& totals, const Tensor& buffer, int64_t key) {
    run_copy(Op::Round, buffer, totals, table_of(totals), packed, key);
  }

  static void mask_strided(const Tensor& buffer, const Tensor& flags, int64_t units, int64_t width, int64_t first) {
    run_mask(buffer, flags, period_of(flags, units, width, first));
  }

  static void gather_strided(const Tensor& buffer, const Tensor& chosen, int64_t units, int64_t width, int64_t first,
                             const Tensor& packed) {
    run_copy(Op::Gather, buffer, chosen, period_of(chosen, units, width, first), packed);
  }

  static void scatter_strided(const Tensor& packed, const Tensor& chosen, int64_t units, int64_t width, int64_t first,
                              const Tensor& buffer) {
    run_copy(Op::Scatter, buffer, chosen, period_of(chosen, units, width, first), packed);
  }

  static void round_strided(const Tensor& packed, const Tensor& chosen, int64_t units, int64_t width, int64_t first,
                            const Tensor& buffer, int64_t key) {
    run_copy(Op::Round, buffer, chosen, period_of(chosen, units, width, first), packed, key);
  }

  template <class Library>
  static void register_in(Library& library) {
    library.impl("mask", TORCH_BOX(&mask));
    library.impl("gather", TORCH_BOX(&gather));
    library.impl("scatter", TORCH_BOX(&scatter));
    library.impl("round", TORCH_BOX(&round));
    library.impl("mask_strided", TORCH_BOX(&mask_strided));
    library.impl("gather_strided", TORCH_BOX(&gather_strided));
    library.impl("scatter_strided", TORCH_BOX(&scatter_strided));
    library.impl("round_strided", TORCH_BOX(&round_strided));
  }

 private:
  // `stored` is the tensor that holds `table`.
  template <class T>
  static void run_mask(const Tensor& buffer, const Tensor& stored, const T& table) {
    const Job<T> job{Op::Mask, table, flat_of(buffer, stored, true), {}};
    check_apart(buffer, stored);
    Backend::run(job, buffer);
  }

  template <class T>
  static void run_copy(Op op, const Tensor& buffer, const Tensor& stored, const T& table, const Tensor& packed,
                       uint64_t key = 0) {
    const Job<T> job{op, table, flat_of(buffer, stored, op != Op::Gather), flat_of(packed, stored, op == Op::Gather), key};
    STD_TORCH_CHECK(op != Op::Round || (job.packed.dtype == Dtype::Float32 && job.buffer.dtype != Dtype::Float32),
                    "the compiled kernels round from float32 to float16 or bfloat16");
    check_apart(packed, buffer);
    check_apart(op == Op::Gather ? packed : buffer, stored);
    Backend::run(job, buffer);
  }
};

}  // namespace dsx
