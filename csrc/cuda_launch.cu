// Includes no torch header, so nvcc compiles it the same beside any build of torch.
#include <cuda_runtime.h>

#undef NDEBUG  // the assertion below is how a bad table is reported
#include <cassert>

#include "cuda_launch.h"
#include "cuda_strided.h"
#include "cuda_thread.h"

namespace dsx::cuda {

template <class J>
__global__ void __launch_bounds__(kBlockThreads) table_kernel(const J job) {
  const bool valid = run_thread(job, Thread{blockIdx.x, gridDim.x, threadIdx.x, kBlockThreads});
  assert(valid && "the table is out of order or does not fit the tensors");
}

template <class T>
const char* launch_job(const Job<T>& job, void* stream) {
  with_typed_job(job, [stream](const auto& typed) {
    table_kernel<<<blocks_for(typed), kBlockThreads, 0, static_cast<cudaStream_t>(stream)>>>(typed);
  });
  const cudaError_t status = cudaGetLastError();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

const char* launch(const Job<Table>& job, void* stream) { return launch_job(job, stream); }
const char* launch(const Job<Period>& job, void* stream) { return launch_job(job, stream); }

}  // namespace dsx::cuda
