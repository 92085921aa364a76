// Registers the CPU kernels with torch, and runs them on its thread pool.
#include <torch/csrc/stable/ops.h>

#include "bindings.h"
#include "cpu_thread.h"

namespace dsx {
namespace {

constexpr int64_t kGrain = 32768;  // elements below which waking a thread costs more than it saves

void run_on_cpu(const Job& job, const Tensor&) {
  with_typed_job(job, [](const auto& typed) {
    STD_TORCH_CHECK(cpu::is_valid(typed), "the run table is out of order or does not fit the tensors");
    const bool streaming = cpu::should_stream(typed);
    torch::stable::parallel_for(0, typed.segments().total, kGrain,
                                [&](int64_t begin, int64_t end) { cpu::run_thread(typed, begin, end, streaming); });
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(deepspeed_ext, CPU, library) { Ops<run_on_cpu>::register_in(library); }

}  // namespace dsx
