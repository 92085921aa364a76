// Registers the CUDA kernels with torch.
#include <torch/csrc/stable/accelerator.h>

#include "bindings.h"
#include "cuda_launch.h"

namespace dsx {
namespace {

struct OnCuda {
  template <class T>
  static void run(const Job<T>& job, const Tensor& buffer) {
    const auto device = buffer.get_device_index();
    const torch::stable::accelerator::DeviceGuard guard(device);
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device, &stream));
    const char* failure = cuda::launch(job, stream);
    STD_TORCH_CHECK(failure == nullptr, "the kernel launch failed: ", failure);
  }
};

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(deepspeed_ext, CUDA, library) { Ops<OnCuda>::register_in(library); }

}  // namespace dsx
