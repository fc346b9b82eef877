// Every operation runs the CPU's kernel, under CUDA's rules on mixed devices and on when the host waits.
#include "device.h"

namespace simulated {
namespace {

using c10::OperatorHandle;

c10::ArrayRef<IValue> arguments_of(const OperatorHandle& op, const Stack* stack) {
  return torch::jit::last(*stack, op.schema().arguments().size());
}

void launch(const std::string& name, Accesses accesses, bool host_waits) {
  report("launched", {name, current_stream().id(), std::move(accesses.numbers)});
  if (host_waits) report("stream_synchronized", {current_stream().id()});
}

Tensor copy(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (to.numel() == 0) return to;
  host_view(to).copy_(host_view(from));
  Accesses accesses;
  accesses.add(from, false);
  accesses.add(to, true);
  bool crosses = on_device(from) != on_device(to);
  bool into_pageable = to.is_cpu() && !is_pinned(to);
  launch("aten::copy_", accesses, crosses && (!non_blocking || into_pageable));
  return to;
}

// The indices of `tensor[...]`, which is the only list of optional tensors.
bool is_indices(const IValue& value) { return value.isOptionalTensorList(); }

// The host waits for what it is to read: a number, or the size of a result.
bool host_must_wait(const OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  for (const auto& argument : arguments) {
    if (!is_indices(argument)) continue;
    bool waits = false;
    each_tensor(argument,
                [&](const Tensor& index) { waits |= index.is_cpu() || index.dtype() == at::kBool; });
    return waits;
  }
  return op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape);
}

bool mixes_devices(const OperatorHandle& op, c10::ArrayRef<IValue> arguments) {
  bool mixes = false;
  for (size_t i = 0; i < arguments.size(); i++) {
    if (is_indices(arguments[i])) continue;
    bool may_be_a_number = i > 0 || op.hasTag(at::Tag::pointwise);
    may_be_a_number &= !is_written(op.schema().arguments()[i]);
    each_tensor(arguments[i], [&](const Tensor& tensor) {
      mixes |= !on_device(tensor) && !(may_be_a_number && tensor.dim() == 0);
    });
  }
  return mixes;
}

// What a result such as `Tensor(a!)` stands for.
const IValue& argument_returned(const OperatorHandle& op, const Stack& arguments,
                                const c10::Argument& result) {
  for (size_t i = 0; i < arguments.size(); i++) {
    const auto& argument = op.schema().arguments()[i];
    if (is_written(argument) && *argument.alias_info() == *result.alias_info()) return arguments[i];
  }
  TORCH_CHECK(false, "The simulated device has no kernel for the view ", op.schema().name());
}

// CUDA sums in a tree. The CPU's running sum in fp32 is off by 1e-5 for a large tensor.
void take_norms_exactly(const OperatorHandle& op, Stack* stack) {
  auto tensors = (*stack)[0].toTensorVector();
  auto dtype = std::exchange((*stack)[2], at::kDouble).toOptional<at::ScalarType>();
  op.redispatchBoxed(kHostKernel, stack);
  auto norms = stack->back().toTensorList();
  for (size_t i = 0; i < norms.size(); i++)
    norms[i] = norms.get(i).to(dtype.value_or(tensors[i].scalar_type()));
}

void run(const OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const Stack given = torch::jit::pop(*stack, schema.arguments().size());
  TORCH_CHECK(!mixes_devices(op, given), "Expected all tensors to be on the same device, but found ",
              own_device(), " and cpu in ", schema.name());

  Stack views;
  for (const auto& value : given)
    views.push_back(value.isDevice() ? c10::Device(c10::kCPU) : map_tensors(value, host_view));
  Stack results = views;
  bool takes_norms = schema.operator_name() == c10::OperatorName("aten::_foreach_norm", "Scalar");
  takes_norms ? take_norms_exactly(op, &results) : op.redispatchBoxed(kHostKernel, &results);

  Accesses accesses;
  for (size_t i = 0; i < given.size(); i++) {
    bool writes = is_written(schema.arguments()[i]);
    if (writes && given[i].isTensor() && given[i].toTensor().defined()) {
      const Tensor &out = given[i].toTensor(), &view = views[i].toTensor();
      if (out.sizes() != view.sizes()) {  // An empty `out=`, which the kernel has resized.
        resize(out, view.sizes(), view.strides());
        host_view(out).copy_(view);
      }
    }
    each_tensor(given[i], [&](const Tensor& tensor) { accesses.add(tensor, writes); });
  }
  for (size_t i = 0; i < results.size(); i++) {
    const auto& result = schema.returns()[i];
    stack->push_back(result.alias_info() ? argument_returned(op, given, result)
                                         : map_tensors(results[i], device_copy));
    if (!result.alias_info())
      each_tensor(stack->back(), [&](const Tensor& tensor) { accesses.add(tensor, true); });
  }
  launch(schema.name(), accesses, host_must_wait(op, given));
}

// One operation, unless the lists mix devices. CUDA then also takes one tensor at a time.
void run_foreach(const OperatorHandle& op, Stack* stack) {
  auto arguments = arguments_of(op, stack);
  if (mixes_devices(op, arguments)) return op.redispatchBoxed(kHostKernel, stack);
  if (is_written(op.schema().arguments()[0]))  // torch leaves this to the kernel.
    each_tensor(arguments[0], [](const Tensor& tensor) { tensor.unsafeGetTensorImpl()->bump_version(); });
  run(op, stack);
}

// Reports what the host's own kernels do to pinned memory.
void watch_host(const OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  Accesses accesses;
  bool uses_device = false;
  auto arguments = arguments_of(op, stack);
  for (size_t i = 0; i < arguments.size(); i++) {
    const auto& argument = op.schema().arguments()[i];
    bool is_viewed = argument.alias_info() && !is_written(argument);
    each_tensor(arguments[i], [&](const Tensor& tensor) {
      uses_device |= on_device(tensor);
      if (!is_viewed && is_pinned(tensor)) accesses.add(tensor, is_written(argument));
    });
  }
  if (!uses_device && !accesses.numbers.empty() && !op.hasTag(at::Tag::inplace_view)) {
    // Other operations come back here as those that they are made of.
    if (op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || op.schema().name() == "aten::copy_")
      report("host_accessed", {accesses.numbers});
  }
  constexpr auto own_key = c10::DispatchKey::TESTING_ONLY_GenericMode;
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, own_key), stack);
}

// A fallback would not do: torch prefers its decompositions, which a GPU does not run.
bool needs_kernel(const OperatorHandle& op) {
  const auto& schema = op.schema();
  if (op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) return false;
  if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) return false;
  return op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || schema.name() == "aten::convolution" ||
         schema.name() == "aten::convolution_backward";
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_copy_from", copy);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    // CUDA has one kernel for each of these, where the host goes through the list.
    if (name.name.starts_with("aten::_foreach_") || name.name == "aten::split_with_sizes_copy")
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_foreach>());
    else if (needs_kernel(*op))
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run>());
  }
}

// torch leaves this key to tests, and a thread can switch it on for all tensors.
TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<watch_host>());
  c10::impl::tls_set_dispatch_key_included(c10::DispatchKey::TESTING_ONLY_GenericMode, true);
}

}  // namespace simulated
