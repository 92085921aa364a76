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

inline Flat flat_of(const Tensor& tensor, const Tensor& totals, bool written) {
  STD_TORCH_CHECK(tensor.dim() == 1 && tensor.is_contiguous(), "tensors must be one-dimensional and contiguous");
  STD_TORCH_CHECK(tensor.device() == totals.device(), "the tensors and the run table must be on one device");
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

inline void check_apart(const Tensor& written, const Tensor& read) {
  const auto begin = [](const Tensor& t) { return reinterpret_cast<uintptr_t>(t.const_data_ptr()); };
  const auto end = [&](const Tensor& t) { return begin(t) + t.numel() * t.element_size(); };
  STD_TORCH_CHECK(end(written) <= begin(read) || end(read) <= begin(written), "the tensors must not overlap");
}

// The three ops of a back end, given the function that runs a job on the device of a tensor.
template <void (*run)(const Job&, const Tensor&)>
struct Ops {
  static void mask(const Tensor& buffer, const Tensor& totals) {
    const Job job{Op::Mask, table_of(totals), flat_of(buffer, totals, true), {}};
    check_apart(buffer, totals);
    run(job, buffer);
  }

  static void gather(const Tensor& buffer, const Tensor& totals, const Tensor& packed) {
    const Job job{Op::Gather, table_of(totals), flat_of(buffer, totals, false), flat_of(packed, totals, true)};
    check_apart(packed, buffer);
    check_apart(packed, totals);
    run(job, buffer);
  }

  static void scatter(const Tensor& packed, const Tensor& totals, const Tensor& buffer) {
    const Job job{Op::Scatter, table_of(totals), flat_of(buffer, totals, true), flat_of(packed, totals, false)};
    check_apart(buffer, packed);
    check_apart(buffer, totals);
    run(job, buffer);
  }

  template <class Library>
  static void register_in(Library& library) {
    library.impl("mask", TORCH_BOX(&mask));
    library.impl("gather", TORCH_BOX(&gather));
    library.impl("scatter", TORCH_BOX(&scatter));
  }
};

}  // namespace dsx
