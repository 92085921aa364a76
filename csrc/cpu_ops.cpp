// Registers the CPU kernels with torch, and runs them on its thread pool.
#include <torch/csrc/stable/ops.h>

#include "bindings.h"
#include "cpu_strided.h"
#include "cpu_thread.h"

namespace dsx {
namespace {

constexpr int64_t kGrain = 32768;  // elements below which waking a thread costs more than it saves

struct OnCpu {
  template <class T>
  static void run(const Job<T>& job, const Tensor&) {
    with_typed_job(job, [](const auto& typed) {
      STD_TORCH_CHECK(cpu::is_valid(typed), "the table is out of order or does not fit the tensors");
      torch::stable::parallel_for(0, typed.positions(), kGrain, [&](int64_t begin, int64_t end) {
        if constexpr (std::is_same_v<T, Period>) {
          cpu::run_thread(typed, begin, end);
        } else {
          cpu::run_thread(typed, begin, end, cpu::should_stream(typed));
        }
      });
    });
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(deepspeed_ext, CPU, library) { Ops<OnCpu>::register_in(library); }

}  // namespace dsx
