// Collectives on the device. Gloo moves the bytes at once, and the streams are ordered as NCCL orders them.
#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "device.h"

namespace simulated {
namespace {

using c10d::ProcessGroup;
using c10d::ReduceOp;

// Made on the stream of the collective. Waiting holds back the current stream, and not the host.
struct QueuedWork : c10d::Work {
  c10::Event done{kDevice};
  std::vector<Tensor> outputs;
  c10::intrusive_ptr<c10::ivalue::Future> future;

  explicit QueuedWork(std::vector<Tensor> tensors) : outputs(std::move(tensors)) {
    done.record(current_stream());
    future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{own_device()});
    future->markCompleted(outputs);
  }
  bool wait(std::chrono::milliseconds) override {
    done.block(current_stream());
    return true;
  }
  bool isCompleted() override { return done.query(); }
  std::vector<Tensor> result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
};

c10::Stream stream_of(const ProcessGroup& group) {
  static std::map<std::string, c10::Stream> streams;
  if (!streams.contains(group.getGroupName())) streams.emplace(group.getGroupName(), new_stream());
  return streams.at(group.getGroupName());
}

// The group has its gloo backend for the device alone, so that torch itself refuses host tensors.
c10::intrusive_ptr<ProcessGroup> for_host_tensors(ProcessGroup& group) {
  auto twin = c10::make_intrusive<ProcessGroup>(group.getRank(), group.getSize());
  twin->setBackend(c10::kCPU, ProcessGroup::BackendType::GLOO, group.getBackend(kDevice));
  return twin;
}

Tensor as_nccl_takes_it(const Tensor& tensor) {
  TORCH_CHECK_VALUE(on_device(tensor) && !tensor.is_sparse(), "Tensors must be on the device and dense");
  TORCH_CHECK_VALUE(tensor.is_non_overlapping_and_dense(), "Tensors must be contiguous");
  TORCH_CHECK_TYPE(tensor.dtype() != at::kShort,
                   "Input tensor data type is not supported for NCCL process group");
  return host_view(tensor);
}

// Returns once the bytes have moved.
void run_on_gloo(const c10::OperatorHandle& op, Stack views) {
  std::vector<Tensor> integers;
  each_tensor(views[0], [&](const Tensor& output) {
    if (at::isIntegralType(output.scalar_type(), false)) integers.push_back(output);
  });
  auto position = [&](const char* name) { return op.schema().argumentIndexWithName(name); };
  auto reduction = position("reduce_op");
  bool averages = reduction && *views[*reduction].toCustomClass<ReduceOp>() == ReduceOp::AVG;
  if (averages && !integers.empty()) views[*reduction] = c10::make_intrusive<ReduceOp>(ReduceOp::SUM);

  auto group = for_host_tensors(*views[*position("process_group")].toCustomClass<ProcessGroup>());
  views[*position("process_group")] = group;
  op.redispatchBoxed(kHostKernel, &views);
  views.back().toCustomClass<c10d::Work>()->wait();
  if (averages)  // NCCL averages integers too, and gloo does not.
    for (auto& sum : integers) sum.div_(group->getSize(), "trunc");
}

void run_collective(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const Stack given = torch::jit::pop(*stack, schema.arguments().size());
  auto position = [&](const char* name) { return schema.argumentIndexWithName(name).value(); };
  auto group = given[position("process_group")].toCustomClass<ProcessGroup>();

  Stack views;
  for (const auto& value : given) views.push_back(map_tensors(value, as_nccl_takes_it));
  run_on_gloo(op, views);

  bool is_barrier = schema.name() == "c10d::barrier";
  bool is_async = given[position("async_op")].toBool() && !is_barrier;
  bool only_sends =
      schema.name() == "c10d::broadcast_" && given[position("root_rank")].toInt() == group->getRank();
  c10::Event queued(kDevice);
  queued.record(current_stream());
  c10::StreamGuard on_its_stream(is_async ? stream_of(*group) : current_stream());
  queued.block(current_stream());

  Accesses accesses;
  std::vector<Tensor> outputs;
  for (size_t i = 0; i < given.size(); i++) {
    each_tensor(given[i], [&](const Tensor& tensor) {
      if (i == 0) outputs.push_back(tensor);
      if (is_async) record_stream(tensor.storage().data_ptr(), current_stream());  // NCCL keeps it alive.
      accesses.add(tensor, i == 0 && !only_sends);
    });
  }
  report("launched", {schema.name(), current_stream().id(), accesses.numbers});
  if (is_barrier) report("stream_synchronized", {current_stream().id()});

  if (schema.returns().size() > 1) stack->push_back(given[0]);
  stack->emplace_back(c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<QueuedWork>(outputs)));
}

}  // namespace

TORCH_LIBRARY_IMPL(c10d, PrivateUse1, library) {
  Replacing replacing;
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (op && name.name.starts_with("c10d::") && op->schema().argumentIndexWithName("async_op"))
      library.impl(name.name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_collective>());
  }
}

}  // namespace simulated
