// A second torch device whose memory is host memory.
//
// Only allocation, views and copies have kernels of their own. Every other op passes CUDA's same-device check and then
// runs its CPU kernel.

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

namespace {

using at::Tensor;
using c10::IntArrayRef;
using std::optional;

const c10::Device kDevice(c10::DeviceType::PrivateUse1, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// Memory

struct Usage {
  std::mutex mutex;  // Autograd allocates in a thread of its own, as it does for a GPU.
  int64_t live_bytes = 0;
  int64_t peak_bytes = 0;
  int64_t allocations = 0;
  int64_t until_failure = 0;  // Zero when no allocation is to fail.
} usage;

struct Block {
  void* data;
  int64_t bytes;
};

void free_block(void* context) {
  auto* block = static_cast<Block*>(context);
  std::lock_guard lock(usage.mutex);
  usage.live_bytes -= block->bytes;
  c10::free_cpu(block->data);
  delete block;
}

struct CountingAllocator : at::Allocator {
  at::DataPtr allocate(size_t bytes) override {
    // As with CUDA, an empty tensor takes no memory, and so cannot run out of it.
    if (bytes == 0) return {nullptr, kDevice};
    std::lock_guard lock(usage.mutex);
    const bool fails = usage.until_failure > 0 && --usage.until_failure == 0;
    TORCH_CHECK_WITH(OutOfMemoryError, !fails, "The simulated device is out of memory. Tried to allocate ", bytes,
                     " bytes.");
    auto* block = new Block{c10::alloc_cpu(bytes), static_cast<int64_t>(bytes)};
    usage.allocations += 1;
    usage.live_bytes += block->bytes;
    usage.peak_bytes = std::max(usage.peak_bytes, usage.live_bytes);
    return {block->data, block, &free_block, kDevice};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override { std::memcpy(target, source, bytes); }
} allocator;

REGISTER_ALLOCATOR(c10::DeviceType::PrivateUse1, &allocator)

std::tuple<int64_t, int64_t, int64_t> read_usage() {
  std::lock_guard lock(usage.mutex);
  return {usage.live_bytes, usage.peak_bytes, usage.allocations};
}

void reset_peak() {
  std::lock_guard lock(usage.mutex);
  usage.peak_bytes = usage.live_bytes;
}

// Returns what was left of the previous countdown, which is zero if that allocation has failed.
int64_t fail_allocation(int64_t nth) {
  std::lock_guard lock(usage.mutex);
  return std::exchange(usage.until_failure, nth);
}

// Kernels

// A CPU tensor over the same memory, which it keeps alive.
Tensor host_view(const Tensor& tensor) {
  if (!tensor.is_privateuseone()) return tensor;
  auto keep_alive = [storage = tensor.storage()](void*) {};
  return at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), keep_alive,
                       tensor.options().device(at::kCPU));
}

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device>,
             optional<bool> /*pin_memory*/, optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<at::Device>, optional<bool> /*pin_memory*/) {
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, c10::dtype_or_default(dtype));
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (tensor.sizes() == sizes) return tensor;
  c10::StorageImpl* storage = tensor.storage().unsafeGetStorageImpl();
  const size_t needed = at::detail::computeStorageNbytesContiguous(sizes, tensor.itemsize(), tensor.storage_offset());
  // The shape changes last, so that a failed allocation leaves the tensor as it was.
  if (needed > storage->nbytes()) {
    at::DataPtr larger = allocator.allocate(needed);
    if (storage->nbytes() > 0) std::memcpy(larger.get(), storage->data(), storage->nbytes());
    storage->set_data_ptr_noswap(std::move(larger));
    storage->set_nbytes(needed);
  }
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool /*non_blocking*/) {
  // The outer copy_ counts the write. Counting it twice would upset autograd's version checks.
  at::AutoDispatchBelowADInplaceOrView guard;
  if (target.numel() > 0) host_view(target).copy_(host_view(source));
  return target;
}

// The CPU fallback writes an op's outputs back with this.
Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  if (target.is_privateuseone()) resize(target, source.sizes(), std::nullopt);
  return copy_from(source, target, false);
}

Tensor& set_storage(Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (strides.data() == nullptr) {
    impl->set_sizes_contiguous(sizes);
    impl->set_storage_offset(offset);
  } else {
    impl->set_sizes_and_strides(sizes, strides, offset);
  }
  return tensor;
}

// Every op has finished when it returns, so there is no later use to wait for.
void record_stream(Tensor&, at::Stream) {}

// Gives the tensor the other's device and memory, without the check that `tensor.data = other` makes.
void rebind(const Tensor& tensor, const Tensor& other) {
  tensor.unsafeGetTensorImpl()->shallow_copy_from(other.getIntrusivePtr());
}

// The same-device check

// Like CUDA, this accepts a host tensor that has no dimensions and is only read.
void check_device(const c10::FunctionSchema& schema, const c10::Argument& argument, const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu()) return;
  const bool written = argument.alias_info() != nullptr && argument.alias_info()->isWrite();
  TORCH_CHECK(tensor.dim() == 0 && !written, "Expected all tensors to be on the same device, but found ", kDevice,
              " and cpu in ", schema.name(), " (", argument.name(), ")");
}

void check_and_run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& arguments = op.schema().arguments();
  const auto values = torch::jit::last(*stack, arguments.size());
  // The indexes of `tensor[indexes]` are a list of optional tensors. CUDA takes them from the host, so they pass.
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (values[i].isTensor()) {
      check_device(op.schema(), arguments[i], values[i].toTensor());
    } else if (values[i].isTensorList()) {
      for (const Tensor& tensor : values[i].toTensorVector()) check_device(op.schema(), arguments[i], tensor);
    }
  }
  // The fallback works on copies, so a view op without a kernel below would silently stop aliasing.
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&check_and_run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("record_stream", record_stream);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", set_storage);
}

TORCH_LIBRARY(sim, m) {
  m.def("host_view(Tensor tensor) -> Tensor");
  m.impl("host_view", c10::DispatchKey::PrivateUse1, host_view);
  m.def("rebind", rebind);
  m.def("read_usage", read_usage);
  m.def("reset_peak", reset_peak);
  m.def("fail_allocation", fail_allocation);
}
