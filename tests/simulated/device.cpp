// The operations of the simulated device. Those that make, view or copy memory are written here.
// Every other one is checked as CUDA would check it, and then done by its CPU kernel.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <functional>
#include <set>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "runtime.h"

namespace simulated {
using at::IntArrayRef;
using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using std::optional;

// The host's share of the work is hidden from autocast and from Python's dispatch modes.
struct Unobserved {
  c10::impl::ExcludeDispatchKeyGuard guard{c10::autocast_dispatch_keyset | c10::python_ks};
};

// ---- Memory ----

Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return Tensor(at::detail::empty_generic(sizes, &device_memory, DispatchKeySet(DispatchKey::CUDA),
                                          c10::dtype_or_default(dtype), format));
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<Device> device, optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return Tensor(at::detail::empty_strided_generic(sizes, strides, &device_memory,
                                                  DispatchKeySet(DispatchKey::CUDA),
                                                  c10::dtype_or_default(dtype)));
}

// A new tensor on the current device, with a host tensor's values and order of dimensions.
Tensor device_copy(const Tensor& host) {
  const Tensor dense = host.is_non_overlapping_and_dense() ? host : host.contiguous();
  Tensor copy = empty_strided(dense.sizes(), dense.strides(), dense.scalar_type(), {}, {}, {});
  host_alias(copy).copy_(dense);
  return copy;
}

// Without strides, the tensor becomes contiguous. Its storage grows if it must.
void lay_out(const Tensor& tensor, IntArrayRef sizes, IntArrayRef strides = {}) {
  auto* impl = tensor.unsafeGetTensorImpl();
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  const size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                        tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
}

const Tensor& resize_(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat>) {
  if (tensor.sizes() != sizes) lay_out(tensor, sizes);
  return tensor;
}

Tensor& set_(Tensor& tensor, c10::Storage storage, int64_t offset, IntArrayRef sizes,
             IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on ",
              tensor.device(), " to a storage on ", storage.device());
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  tensor.unsafeGetTensorImpl()->set_storage_offset(offset);
  lay_out(tensor, sizes, strides);
  return tensor;
}

Tensor& set_to_whole_storage(Tensor& tensor, c10::Storage storage) {
  const int64_t length = storage.nbytes() / tensor.itemsize();
  return set_(tensor, std::move(storage), 0, {length}, {});
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (to.is_cpu() != from.is_cpu() && to.numel() > 0) {
    const Tensor& host = to.is_cpu() ? to : from;
    if (!non_blocking || !pinned_memory.holds(host.const_data_ptr())) {
      wait_for_device(to.is_cpu() ? "a copy to the host" : "a copy to the device");
    }
  }
  Unobserved unobserved;
  host_alias(to).copy_(host_alias(from));
  return to;
}

// ---- Every other operation ----

// The same value with each of its tensors replaced, also within lists.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const IValue& member : value.toListRef()) mapped.push_back(map_tensors(member, replace));
  return mapped;
}

// Their result, or its size, is a number that the host must have before it can go on.
const std::set<std::string> READ_BY_THE_HOST = {
    "aten::_local_scalar_dense", "aten::equal",    "aten::nonzero",    "aten::masked_select",
    "aten::repeat_interleave",   "aten::bincount", "aten::unique_dim", "aten::unique_consecutive",
    "aten::_unique",             "aten::_unique2"};

// One call of an operation, whose arguments move to the host and whose results move back.
class Call {
 public:
  Call(const c10::FunctionSchema& schema, c10::ArrayRef<IValue> arguments)
      : schema_(schema), given_(arguments.vec()) {}

  IValue to_host(size_t position) {
    const IValue& value = given_[position];
    if (value.isDevice()) {
      be_on(value.toDevice(), "device");
      return Device(kCPU);
    }
    if (value.isGenerator()) {
      const at::Generator generator = value.toGenerator();
      TORCH_CHECK(generator.device().is_cuda(),
                  "Expected a 'cuda' device type for generator but found 'cpu'");
      return generator.get<DeviceGenerator>()->host;
    }
    const c10::Argument& argument = schema_.arguments()[position];
    return map_tensors(value, [&](const Tensor& tensor) { return to_host(tensor, argument); });
  }

  IValue to_device(size_t position, const IValue& result) {
    c10::OptionalDeviceGuard guard(device_);
    const c10::AliasInfo* alias = schema_.returns()[position].alias_info();
    if (!alias) return map_tensors(result, device_copy);
    for (size_t i = 0; alias->isWrite() && i < given_.size(); i++) {
      const c10::AliasInfo* other = schema_.arguments()[i].alias_info();
      if (other && *other == *alias) return given_[i];
    }
    TORCH_CHECK(false, "The simulated device has no kernel for the view ", schema_.name());
  }

  void fill_empty_outputs() {
    for (const auto& [output, host] : empty_outputs_) {
      lay_out(output, host.sizes());
      host_alias(output).copy_(host);
    }
  }

 private:
  Tensor to_host(const Tensor& tensor, const c10::Argument& argument) {
    // `index` has made these waits already, in the part of it that all devices share.
    const bool puts = schema_.name() == "aten::_index_put_impl_";
    if (argument.name() == "indices" && (puts || schema_.name() == "aten::index")) {
      const bool masks = puts && tensor.scalar_type() == at::kBool && !fills_by_one_mask();
      if (masks || (puts && tensor.is_cpu())) wait_for_device("a mask, or an index on the host");
      if (tensor.is_cpu()) return tensor;
    }
    const bool written = argument.alias_info() && argument.alias_info()->isWrite();
    if (tensor.is_cpu() && tensor.dim() == 0 && !written) return tensor;  // It counts as a number.
    be_on(tensor.device(), argument.name());
    if (!argument.is_out() || tensor.numel() > 0) return host_alias(tensor);
    // The kernel will resize it, which an alias cannot follow.
    empty_outputs_.emplace_back(tensor, at::empty(tensor.sizes(), tensor.options().device(kCPU)));
    return empty_outputs_.back().second;
  }

  // torch turns `tensor[mask] = number` into `masked_fill_`.
  bool fills_by_one_mask() const {
    return given_[1].toListRef().size() == 1 && given_[2].toTensor().is_cpu() &&
           !given_[3].toBool();
  }

  void be_on(Device device, const std::string& argument) {
    if (device.is_cuda() && !device.has_index()) device.set_index(current);
    TORCH_CHECK(device.is_cuda() && device == device_.value_or(device),
                "Expected all tensors to be on the same device, but ", schema_.name(), " got `",
                argument, "` on ", device);
    device_ = device;
  }

  const c10::FunctionSchema& schema_;
  const std::vector<IValue> given_;
  optional<Device> device_;
  std::vector<std::pair<Tensor, Tensor>> empty_outputs_;
};

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t count = schema.arguments().size(), first = stack->size() - count;
  // `repeat_interleave` need not wait if it is told its `output_size`.
  const bool told = schema.name() == "aten::repeat_interleave" && !stack->back().isNone();
  if (READ_BY_THE_HOST.count(schema.name()) && !told) wait_for_device(schema.name());

  Unobserved unobserved;
  Call call(schema, torch::jit::last(*stack, count));
  for (size_t i = 0; i < count; i++) (*stack)[first + i] = call.to_host(i);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  call.fill_empty_outputs();
  for (size_t i = 0; i < schema.returns().size(); i++) {
    (*stack)[first + i] = call.to_device(i, (*stack)[first + i]);
  }
}

// ---- Collectives ----

// The group's backend for `cuda` is gloo, which is handed the host's aliases. NCCL's rules hold.
void communicate(const c10::OperatorHandle& op, DispatchKeySet keys, torch::jit::Stack* stack) {
  if (!keys.has(DispatchKey::CUDA)) {  // A group without a backend for the CPU refuses this.
    op.redispatchBoxed(keys & DispatchKeySet(DispatchKeySet::FULL_AFTER, DispatchKey::BackendSelect),
                       stack);
    return;
  }
  const size_t first = stack->size() - op.schema().arguments().size();
  std::map<const c10::TensorImpl*, Tensor> originals;
  const auto to_host = [&](const Tensor& tensor) {
    TORCH_CHECK(tensor.device() == Device(kCUDA, current), op.schema().name(), " got a tensor on ",
                tensor.device(), " in the rank of cuda:", static_cast<int>(current));
    TORCH_CHECK(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
    Tensor alias = host_alias(tensor);
    originals[alias.unsafeGetTensorImpl()] = tensor;
    return alias;
  };
  const auto back = [&](const Tensor& alias) { return originals.at(alias.unsafeGetTensorImpl()); };

  Unobserved unobserved;
  for (size_t i = first; i < stack->size(); i++) (*stack)[i] = map_tensors((*stack)[i], to_host);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CUDA), stack);
  if (const auto work = stack->back().toCustomClass<c10d::Work>()) work->wait();
  for (size_t i = first; i < stack->size(); i++) (*stack)[i] = map_tensors((*stack)[i], back);
}

// ---- Registration ----

TORCH_LIBRARY_IMPL(_, CUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", &empty);
  library.impl("empty_strided", &empty_strided);
  library.impl("resize_", &resize_);
  library.impl("set_.source_Storage", &set_to_whole_storage);
  library.impl("set_.source_Storage_storage_offset", &set_);
  library.impl("copy_", &copy_);
  library.impl("record_stream", [](Tensor&, Stream) {});
  // Views touch no memory, so torch's own serve every device.
  library.impl("_reshape_alias", &at::native::_reshape_alias);
  library.impl("as_strided", &at::native::as_strided_tensorimpl);
  library.impl("unfold", &at::native::unfold);
  library.impl("view", &at::native::view);
  library.impl("view_as_complex", &at::native::view_as_complex);
  library.impl("view_as_real", &at::native::view_as_real);
}

// BackendSelect is the last stop before a device's kernel, and c10d leaves it free.
TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  for (const char* name :
       {"allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_", "allreduce_",
        "allreduce_coalesced_", "alltoall_", "alltoall_base_", "broadcast_", "gather_", "recv_",
        "reduce_", "reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_",
        "scatter_", "send"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&communicate>());
  }
}

// For the Python half, as `torch.ops.simulated`.
TORCH_LIBRARY(simulated, library) {
  library.def("host_alias", &host_alias);
  library.def("device_copy", [](const Tensor& host, Device device) {
    c10::DeviceGuard guard(device);
    return device_copy(host);
  });
  library.def("resize_storage", [](c10::Storage storage, int64_t bytes) {
    resize_storage(storage, bytes);
  });
}

extern "C" {
int simulated_current_device() { return current; }
void simulated_set_device(int index) { current = index; }
}

}  // namespace simulated
