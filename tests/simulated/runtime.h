// What CUDA's runtime gives torch: devices, their memory, pinned memory and generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>

namespace simulated {
using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::kCPU;
using c10::kCUDA;
using c10::Stream;

// Python reads and writes this through ctypes. `State` in library.py has the same fields.
struct State {
  int64_t devices = 2;
  int64_t allocated = 0;
  int64_t peak = 0;
  int64_t limit = int64_t{80} << 30;
  int64_t sync_debug_mode = 0;  // 1 warns of a wait, and 2 raises an error.
  int64_t waits = 0;
};
extern "C" {
State simulated_state;
}

// As in CUDA, every new thread begins on device 0.
thread_local DeviceIndex current = 0;

void wait_for_device(const std::string& cause) {
  simulated_state.waits++;
  const auto message = "called a synchronizing CUDA operation: " + cause;
  TORCH_CHECK(simulated_state.sync_debug_mode != 2, message);
  if (simulated_state.sync_debug_mode == 1) TORCH_WARN(message);
}

// A size as torch's allocator writes it.
std::string in_words(int64_t bytes) {
  if (bytes <= 1024) return std::to_string(bytes) + " bytes";
  const int power = bytes <= 1 << 20 ? 1 : bytes <= 1 << 30 ? 2 : 3;
  char text[32];
  std::snprintf(text, sizeof text, "%.2f %ciB", std::ldexp(bytes, -10 * power), " KMG"[power]);
  return text;
}

// Host memory that remembers its blocks.
class Pool : public c10::Allocator {
 public:
  explicit Pool(c10::DeviceType type) : type_(type) {}

  c10::DataPtr allocate(size_t bytes) override {
    const Device device = type_ == kCUDA ? Device(kCUDA, current) : Device(kCPU);
    if (bytes == 0) return {nullptr, device};
    std::lock_guard<std::mutex> lock(mutex_);
    count(bytes);
    auto* block = new Block{this, static_cast<char*>(c10::alloc_cpu(bytes))};
    sizes_[block->start] = bytes;
    return {block->start, block, &release, device};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  bool holds(const void* address) {
    std::lock_guard<std::mutex> lock(mutex_);
    const auto* byte = static_cast<const char*>(address);
    auto next = sizes_.upper_bound(byte);
    return next != sizes_.begin() && byte < std::prev(next)->first + std::prev(next)->second;
  }

 private:
  struct Block {
    Pool* pool;
    char* start;
  };

  static void release(void* context) {
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    Pool& pool = *block->pool;
    std::lock_guard<std::mutex> lock(pool.mutex_);
    pool.count(-pool.sizes_.extract(block->start).mapped());
    c10::free_cpu(block->start);
  }

  void count(int64_t bytes) {
    if (type_ != kCUDA) return;
    State& state = simulated_state;
    TORCH_CHECK_WITH(OutOfMemoryError, bytes < 0 || bytes <= state.limit - state.allocated,
                     "CUDA out of memory. Tried to allocate ", in_words(bytes), ". GPU ",
                     static_cast<int>(current), " has a total capacity of ", in_words(state.limit),
                     " of which ", in_words(state.limit - state.allocated),
                     " is free. Of the allocated memory ", in_words(state.allocated),
                     " is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated.");
    state.allocated += bytes;
    state.peak = std::max(state.peak, state.allocated);
  }

  const c10::DeviceType type_;
  std::mutex mutex_;
  std::map<const char*, int64_t> sizes_;
};

// Never destroyed, because tensors may outlive this library's static objects.
Pool& device_memory = *new Pool(kCUDA);
Pool& pinned_memory = *new Pool(kCPU);

// A CPU tensor over the same bytes, on which torch's CPU kernels can work.
Tensor host_alias(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const c10::Storage& storage = tensor.storage();
  TORCH_CHECK(tensor.numel() == 0 || storage.nbytes() > 0,
              "CUDA error: an illegal memory access was encountered (the storage was freed)");
  const auto let_go = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
  c10::DataPtr bytes(storage.mutable_data(), new c10::Storage(storage), let_go, Device(kCPU));
  Tensor alias = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), storage.nbytes(), std::move(bytes)),
      c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  return alias;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  c10::DeviceGuard guard(storage.device());
  c10::DataPtr fresh = device_memory.allocate(bytes);
  if (const size_t kept = std::min(bytes, storage.nbytes())) {
    std::memcpy(fresh.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

// Work is done at once and in order, so there is one stream, and every event has happened.
struct Guard final : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  static Stream only_stream(Device device) {
    return Stream(Stream::DEFAULT, device.has_index() ? device : Device(kCUDA, current));
  }

  DeviceIndex deviceCount() const noexcept override { return simulated_state.devices; }
  Device getDevice() const override { return Device(kCUDA, current); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < deviceCount(), "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const noexcept override { return only_stream(device); }
  Stream getDefaultStream(Device device) const override { return only_stream(device); }
  Stream getNewStream(Device device, int) const override { return only_stream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return only_stream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }

  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { wait_for_device("an event"); }
  void synchronizeStream(const Stream&) const override { wait_for_device("a stream"); }
  void synchronizeDevice(DeviceIndex) const override { wait_for_device("the device"); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// `torch.Generator("cuda")`. Its numbers are those of a CPU generator with the same seed.
struct DeviceGenerator final : c10::GeneratorImpl {
  DeviceGenerator(DeviceIndex index, at::Generator drawing)
      : GeneratorImpl(Device(kCUDA, index), c10::DispatchKeySet(c10::DispatchKey::CUDA)),
        host(std::move(drawing)) {}

  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl* clone_impl() const override {
    return new DeviceGenerator(device().index(), host.clone());
  }

  at::Generator host;
};

// torch asks these whether it has CUDA, once. So this library must be loaded before torch is.
struct Hooks final : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) { c10::SetAllocator(kCUDA, &device_memory); }

  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex index) const override { return index == current; }
  int getNumGPUs() const override { return simulated_state.devices; }
  DeviceIndex deviceCount() const override { return simulated_state.devices; }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool isPinnedPtr(const void* address) const override { return pinned_memory.holds(address); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<DeviceGenerator>(index, at::detail::createCPUGenerator());
  }
};

}  // namespace simulated

namespace at {
using CUDAHooks = simulated::Hooks;  // The name under which torch looks them up.
REGISTER_CUDA_HOOKS(CUDAHooks)
}  // namespace at
