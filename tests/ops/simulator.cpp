// Runs the kernels' per-thread bodies on the host, one thread after another, for a build with sanitizers.
// It answers requests on standard input until that ends; test_simulator.py is the other side.
#include <sanitizer/asan_interface.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cpu_strided.h"
#include "cpu_thread.h"
#include "cuda_strided.h"
#include "cuda_thread.h"

namespace {

enum class Engine : int64_t { Cuda, Cpu, CpuStreaming };

struct Operand {
  int64_t dtype, size;
  int64_t offset;  // from an aligned address
  int64_t hidden;  // elements that the kernel believes lie before the real ones, to reach 64-bit offsets
};

struct Request {
  Engine engine;
  uint64_t key;
  int64_t op, entries;
  int64_t strided, units, width, first;
  int64_t blocks, block_threads;  // no blocks: the grid of a real launch. On the CPU, a block is a thread
  int64_t first_block, end_block;
  Operand buffer, packed;
};

void receive(void* data, size_t bytes) {
  if (fread(data, 1, bytes, stdin) != bytes) abort();
}

// An allocation that ends with its last element, and whose padding in front is poisoned.
class Memory {
 public:
  explicit Memory(const Operand& operand)
      : operand_(operand), element_(static_cast<dsx::Dtype>(operand.dtype) == dsx::Dtype::Float32 ? 4 : 2) {
    if (posix_memalign(&base_, 64, (operand.offset + operand.size) * element_) != 0) abort();
    ASAN_POISON_MEMORY_REGION(base_, operand.offset * element_);
    receive(data(), operand.size * element_);
  }
  Memory(const Memory&) = delete;
  ~Memory() { free(base_); }

  dsx::Flat flat() const {
    return {reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data()) - operand_.hidden * element_),
            operand_.hidden + operand_.size, static_cast<dsx::Dtype>(operand_.dtype)};
  }
  void send() const { fwrite(data(), element_, operand_.size, stdout); }

 private:
  char* data() const { return static_cast<char*>(base_) + operand_.offset * element_; }

  Operand operand_;
  int64_t element_;
  void* base_ = nullptr;
};

template <class J>
bool run_cuda(const J& job, const Request& request) {
  const int64_t blocks = request.blocks ? request.blocks : dsx::cuda::blocks_for(job);
  const int64_t threads = request.blocks ? request.block_threads : dsx::cuda::kBlockThreads;
  bool valid = true;
  for (int64_t block = request.first_block; block < dsx::lesser(request.end_block, blocks); ++block) {
    for (int64_t index = 0; index < threads; ++index) {
      valid &= dsx::cuda::run_thread(job, {block, blocks, index, threads});
    }
  }
  return valid;
}

template <class J>
bool run_cpu(const J& job, const Request& request) {
  if (!dsx::cpu::is_valid(job)) return false;
  [[maybe_unused]] const bool streaming = request.engine == Engine::CpuStreaming && dsx::cpu::can_stream();
  const int64_t threads = request.blocks ? request.blocks : 1;
  const int64_t total = job.positions(), share = dsx::cuda::ceil_div(total, threads);
  for (int64_t thread = request.first_block; thread < dsx::lesser(request.end_block, threads); ++thread) {
    const int64_t begin = thread * share, end = dsx::lesser(begin + share, total);
    if constexpr (std::is_same_v<decltype(job.table), dsx::Period>) {
      dsx::cpu::run_thread(job, begin, end);
    } else {
      dsx::cpu::run_thread(job, begin, end, streaming);
    }
  }
  return true;
}

template <class T>
std::vector<T> receive_vector(int64_t size) {
  std::vector<T> values(size);
  if (size > 0) receive(values.data(), size * sizeof(T));
  return values;
}

template <class T>
void answer(const Request& request, const T& table) {
  const Memory buffer(request.buffer), packed(request.packed);
  const dsx::Job<T> job{static_cast<dsx::Op>(request.op), table, buffer.flat(), packed.flat(), request.key};
  dsx::with_typed_job(job, [&](const auto& typed) {
    fputc(request.engine == Engine::Cuda ? run_cuda(typed, request) : run_cpu(typed, request), stdout);
  });
  buffer.send();
  packed.send();
  fflush(stdout);
}

}  // namespace

int main() {
  for (Request request; fread(&request, sizeof request, 1, stdin) == 1;) {
    if (request.strided) {
      const auto entries = receive_vector<int32_t>(request.entries);
      answer(request, dsx::Period{entries.data(), request.entries, request.units, request.width, request.first});
    } else {
      // Two allocations, so that a read past either row is caught.
      const auto kept = receive_vector<int64_t>(request.entries), skipped = receive_vector<int64_t>(request.entries);
      answer(request, dsx::Table{kept.data(), skipped.data(), request.entries - 1});
    }
  }
}
