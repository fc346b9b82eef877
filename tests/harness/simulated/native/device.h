// A PrivateUse1 device in host memory. It does all work at once, and reports to `reports.py` what a GPU
// would have queued, on which stream, and who waited for whom.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

namespace simulated {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

constexpr auto kDevice = c10::DeviceType::PrivateUse1;
const c10::DispatchKeySet kHostKernel(c10::DispatchKey::CPU);

// runtime.cpp
c10::Device own_device();
c10::Stream current_stream();
c10::Stream new_stream();
IValue report(const std::string& what, Stack arguments);  // Calls the Python function of that name.

// memory.cpp
bool on_device(const Tensor& tensor);
bool is_pinned(const Tensor& tensor);
Tensor host_view(const Tensor& tensor);
Tensor device_copy(const Tensor& tensor);
void resize(const Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides);
void record_stream(const c10::DataPtr& memory, c10::Stream stream);

// The device or pinned memory that one operation uses, as the fields of `streams.Access` in a row.
struct Accesses {
  std::vector<int64_t> numbers;
  void add(const Tensor& tensor, bool writes);
};

// `value`, with `change` applied to each tensor in it.
inline IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const auto& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

inline void each_tensor(const IValue& value, const std::function<void(const Tensor&)>& visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const auto& item : value.toListRef()) each_tensor(item, visit);
}

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// While it lives, torch does not warn that one of its kernels is replaced.
struct Replacing : c10::WarningHandler {
  c10::WarningUtils::WarningHandlerGuard guard{this};
  void process(const c10::Warning&) override {}
};

}  // namespace simulated
