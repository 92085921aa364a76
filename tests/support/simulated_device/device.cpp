// A second torch device whose memory is host memory.
//
// Only allocation, views and copies have kernels of their own. Every other op passes CUDA's same-device check and then
// runs its CPU kernel. All that touches memory is reported to an observer, which checks the order of the streams.

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <ATen/record_function.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

namespace {

using at::Tensor;
using c10::IntArrayRef;
using std::optional;

const c10::Device kDevice(c10::DeviceType::PrivateUse1, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// Reports. The numbers of both enums are repeated in observer.py.

enum What : int64_t { kAllocate, kFree, kRead, kWrite, kRecordStream };

// kLaunch is queued on the present stream. After kLaunchAndWait the host also waits for that stream. kOnHost is done at
// once by the host, and kNothing only brings news of memory.
enum How : int64_t { kNothing, kLaunch, kLaunchAndWait, kOnHost };

struct Report {
  What what;
  int64_t memory;  // Negative for the host's.
  int64_t start;   // In bytes, or the stream of kRecordStream.
  int64_t stop;
};

using Reports = std::vector<Report>;
void (*observer)(const char* op, How how, const Report* reports, int64_t count) = nullptr;

// Memory may be freed where no Python can run, so that news waits for the next op.
std::mutex news_mutex;
Reports news;

void add_news(Report report) {
  std::lock_guard lock(news_mutex);
  if (observer) news.push_back(report);
}

// Set inside a kernel, whose own ops are not the program's.
thread_local bool in_kernel = false;

struct InKernel {
  const bool before = std::exchange(in_kernel, true);
  ~InKernel() { in_kernel = before; }
};

void tell(const char* op, How how, const Reports& accesses) {
  if (!observer || in_kernel) return;
  Reports all;
  {
    std::lock_guard lock(news_mutex);
    all.swap(news);
  }
  all.insert(all.end(), accesses.begin(), accesses.end());
  if (!all.empty() || how == kLaunchAndWait) observer(op, how, all.data(), all.size());
}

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
  int64_t number;
};

void free_block(void* context) {
  auto* block = static_cast<Block*>(context);
  std::lock_guard lock(usage.mutex);
  usage.live_bytes -= block->bytes;
  add_news({kFree, block->number, 0, 0});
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
    auto* block = new Block{c10::alloc_cpu(bytes), static_cast<int64_t>(bytes), ++usage.allocations};
    add_news({kAllocate, block->number, 0, block->bytes});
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

// Accesses

// The host's storages that a copy has used without blocking. Each counts as pinned, since a config can make it so.
struct Watched {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // It keeps another storage from getting the address.
  int64_t number;
};
std::mutex watched_mutex;
std::unordered_map<const c10::StorageImpl*, Watched> watched;
at::CallbackHandle host_callback = 0;

// Zero for memory that is not followed.
int64_t number_of(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage() || tensor.numel() == 0) return 0;
  if (tensor.is_privateuseone()) {
    const auto* block = tensor.storage().data_ptr().cast_context<Block>(&free_block);
    return block ? block->number : 0;
  }
  std::lock_guard lock(watched_mutex);
  const auto found = watched.find(tensor.storage().unsafeGetStorageImpl());
  return found == watched.end() ? 0 : found->second.number;
}

// A tensor with gaps counts as all that lies between its ends.
void add_access(Reports& accesses, const Tensor& tensor, bool writes) {
  if (const int64_t number = number_of(tensor)) {
    const int64_t start = tensor.storage_offset() * tensor.itemsize();
    const int64_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
    accesses.push_back({writes ? kWrite : kRead, number, start, start + bytes});
  }
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

template <typename Visit>
void for_tensors_in(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& item : value.toListRef()) for_tensors_in(item, visit);
  }
}

std::unique_ptr<at::ObserverContext> before_host_op(const at::RecordFunction& call) {
  bool uses_watched = false, uses_device = false;
  for (const c10::IValue& value : in_kernel ? c10::ArrayRef<const c10::IValue>() : call.inputs()) {
    for_tensors_in(value, [&](const Tensor& tensor) {
      uses_device |= tensor.is_privateuseone();
      uses_watched |= number_of(tensor) < 0;
    });
  }
  const std::string_view name = call.name();
  // These look only at a shape, or leave the reading to an op that they call.
  const bool reads_nothing = name.ends_with("_like") || name.starts_with("aten::new_") || name.starts_with("sim::") ||
                             name.starts_with("aten::is_") || name.starts_with("aten::_has_") ||
                             name == "aten::_to_copy" || name == "aten::result_type" || name == "aten::_unsafe_view";
  if (!uses_watched || uses_device || reads_nothing) return nullptr;
  const auto schema = call.operator_schema();
  if (!schema) return nullptr;  // It is a profiler's label.
  const auto& arguments = schema->arguments();
  Reports accesses;
  for (size_t i = 0; i < arguments.size() && i < call.inputs().size(); ++i) {
    // A view reads nothing, except that this one is all that `numpy` and `tolist` show of themselves.
    if (arguments[i].alias_info() && !is_written(arguments[i]) && name != "aten::resolve_conj") continue;
    for_tensors_in(call.inputs()[i], [&](const Tensor& one) { add_access(accesses, one, is_written(arguments[i])); });
  }
  tell(call.name(), kOnHost, accesses);
  return nullptr;
}

void watch(const Tensor& tensor) {
  static int64_t last_number = 0;
  if (!observer || !tensor.is_cpu() || tensor.numel() == 0) return;
  std::lock_guard lock(watched_mutex);
  watched.try_emplace(tensor.storage().unsafeGetStorageImpl(), tensor.storage().getWeakStorageImpl(), --last_number);
  if (!host_callback) {
    host_callback = at::addGlobalCallback(
        at::RecordFunctionCallback(before_host_op).needsInputs(true).scopes({at::RecordScope::FUNCTION}));
  }
}

// Looking at the host's ops slows all of them down, so it ends with each test.
void stop_watching() {
  std::lock_guard lock(watched_mutex);
  watched.clear();
  if (host_callback) at::removeCallback(std::exchange(host_callback, 0));
}

// Reports work that goes around torch's ops, as a collective or a compiled optimizer does.
void touch(std::string op, at::TensorList read, at::TensorList written) {
  Reports accesses;
  for (const Tensor& tensor : read) add_access(accesses, tensor, false);
  for (const Tensor& tensor : written) add_access(accesses, tensor, true);
  tell(op.c_str(), accesses.empty() ? kNothing : accesses[0].memory < 0 ? kOnHost : kLaunch, accesses);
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

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.numel() > 0 && !in_kernel) {
    const bool crosses = source.device() != target.device();
    if (non_blocking) watch(source), watch(target);
    Reports accesses;
    add_access(accesses, source, false);
    add_access(accesses, target, true);
    tell("aten::copy_", crosses && !non_blocking ? kLaunchAndWait : kLaunch, accesses);
  }
  InKernel inside;
  // The outer copy_ counts the write. Counting it twice would upset autograd's version checks.
  at::AutoDispatchBelowADInplaceOrView guard;
  if (target.numel() > 0) host_view(target).copy_(host_view(source));
  return target;
}

// torch would pin the result of a copy to the host that does not block, and the device has no allocator for that.
Tensor to_copy(const Tensor& source, optional<at::ScalarType> dtype, optional<at::Layout> layout,
               optional<at::Device> device, optional<bool> pin, bool non_blocking, optional<at::MemoryFormat> format) {
  if (!non_blocking || !device || !device->is_cpu()) {
    return at::native::_to_copy(source, dtype, layout, device, pin, non_blocking, format);
  }
  return at::empty_like(source, dtype, layout, device, false, format).copy_(source, true);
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

void record_stream(Tensor& tensor, at::Stream stream) {
  if (const int64_t number = number_of(tensor)) add_news({kRecordStream, number, stream.id(), 0});
}

// Gives the tensor the other's device and memory, without the check that `tensor.data = other` makes.
void rebind(const Tensor& tensor, const Tensor& other) {
  tensor.unsafeGetTensorImpl()->shallow_copy_from(other.getIntrusivePtr());
}

// The same-device check

// Like CUDA, this accepts a host tensor that has no dimensions and is only read.
void check_device(const c10::FunctionSchema& schema, const c10::Argument& argument, const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu()) return;
  TORCH_CHECK(tensor.dim() == 0 && !is_written(argument), "Expected all tensors to be on the same device, but found ",
              kDevice, " and cpu in ", schema.name(), " (", argument.name(), ")");
}

// CUDA waits for a value or a size that the host needs, and for indexes that it must first copy from the host.
bool makes_host_wait(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values) {
  if (op.hasTag(at::Tag::data_dependent_output)) return true;
  const std::string& name = op.schema().name();
  if (name == "aten::index") return false;  // It has prepared its indexes with other ops.
  if (name != "aten::_index_put_impl_") return op.hasTag(at::Tag::dynamic_output_shape);
  bool waits = false;
  for_tensors_in(values[1], [&](const Tensor& index) { waits |= index.is_cpu() || index.scalar_type() == at::kBool; });
  return waits;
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
  const How how = makes_host_wait(op, values) ? kLaunchAndWait : kLaunch;
  const std::vector<c10::IValue> inputs = values.vec();
  {
    InKernel inside;
    // The fallback works on copies, so a view op without a kernel below would silently stop aliasing.
    at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
  }
  Reports accesses;
  for (size_t i = 0; i < arguments.size(); ++i) {
    for_tensors_in(inputs[i], [&](const Tensor& one) { add_access(accesses, one, is_written(arguments[i])); });
  }
  for (const c10::IValue& result : torch::jit::last(*stack, op.schema().returns().size())) {
    for_tensors_in(result, [&](const Tensor& one) { add_access(accesses, one, true); });
  }
  tell(op.schema().name().c_str(), how, accesses);
}

}  // namespace

extern "C" void sim_set_observer(decltype(observer) function) { observer = function; }
extern "C" void sim_tell_news() { tell("", kNothing, {}); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&check_and_run_on_cpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize);
  m.impl("_to_copy", to_copy);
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
  m.def("touch", touch);
  m.def("stop_watching", stop_watching);
  m.def("read_usage", read_usage);
  m.def("reset_peak", reset_peak);
  m.def("fail_allocation", fail_allocation);
}
