// Device and pinned memory, and the operations that only allocate or describe it.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CachingDeviceAllocator.h>

#include "device.h"

namespace simulated {
namespace {

constexpr size_t kAlignment = 512;
constexpr size_t kLargestReused = 1 << 20;

struct Block {
  int64_t id;
  int64_t life;  // How many times it has been handed out.
  c10::StreamId stream;
  size_t size;
  bool pinned;
  void* data;
};

// As in CUDA's caching allocator, a freed block goes straight to the next allocation on its own stream.
struct Heap {
  std::mutex mutex;
  int64_t last_id = 0;
  std::map<std::pair<c10::StreamId, size_t>, std::vector<Block*>> freed;
  std::set<const void*> pinned;
  c10::CachingAllocator::Stat device_bytes;
};
Heap& heap = *new Heap;  // Tensors can outlive static objects.

Block* take(size_t size, bool pinned) {
  std::lock_guard lock(heap.mutex);
  if (!pinned) heap.device_bytes.increase(size);
  auto stream = current_stream().id();
  auto& freed = heap.freed[{stream, size}];
  if (!pinned && !freed.empty()) {
    auto* block = freed.back();
    freed.pop_back();
    block->life++;
    return block;
  }
  auto* block = new Block{++heap.last_id, 0, stream, size, pinned, std::aligned_alloc(kAlignment, size)};
  if (pinned) heap.pinned.insert(block->data);
  return block;
}

void release(void* context) {
  auto* block = static_cast<Block*>(context);
  std::lock_guard lock(heap.mutex);
  if (!block->pinned) {
    heap.device_bytes.decrease(block->size);
    if (block->size <= kLargestReused) return heap.freed[{block->stream, block->size}].push_back(block);
  }
  heap.pinned.erase(block->data);
  std::free(block->data);
  delete block;
}

Block* block_of(const c10::DataPtr& memory) { return memory.cast_context<Block>(release); }

Block* block_of(const Tensor& tensor) {
  bool has_memory = tensor.has_storage() && (tensor.is_cpu() || on_device(tensor));
  return has_memory ? block_of(tensor.storage().data_ptr()) : nullptr;
}

struct Allocator : c10::DeviceAllocator {
  const bool pinned;
  explicit Allocator(bool pinned) : pinned(pinned) {}

  c10::DataPtr allocate(size_t size) override {
    auto device = pinned ? c10::Device(c10::kCPU) : own_device();
    if (size == 0) return {nullptr, device};
    auto* block = take((size + kAlignment - 1) / kAlignment * kAlignment, pinned);
    return {block->data, block, release, device};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    record_stream(memory, stream);
  }
  void resetAccumulatedStats(c10::DeviceIndex) override { heap.device_bytes.reset_accumulated(); }
  void resetPeakStats(c10::DeviceIndex) override { heap.device_bytes.reset_peak(); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = heap.device_bytes;
    return stats;
  }
};
Allocator device_allocator(false), pinned_allocator(true);
REGISTER_ALLOCATOR(kDevice, &device_allocator);

void resize_storage(const c10::Storage& storage, size_t size) {
  auto memory = device_allocator.allocate(size);
  if (auto kept = std::min(size, storage.nbytes())) std::memcpy(memory.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(size);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    std::lock_guard lock(heap.mutex);
    return heap.pinned.contains(data);
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

using Sizes = c10::IntArrayRef;
using std::optional;
const c10::DispatchKeySet kDeviceKeys(c10::DispatchKey::PrivateUse1);

void check_is_own(optional<c10::Device> device) {
  bool is_own = !device || !device->has_index() || *device == own_device();
  TORCH_CHECK(is_own, *device, " belongs to another rank. This one has ", own_device());
}

Tensor empty(Sizes sizes, optional<at::ScalarType> dtype, optional<at::Layout>, optional<c10::Device> device,
             optional<bool> pin, optional<at::MemoryFormat> format) {
  check_is_own(device);
  TORCH_CHECK(!pin.value_or(false), "Only dense CPU tensors can be pinned");
  return at::detail::empty_generic(sizes, &device_allocator, kDeviceKeys, c10::dtype_or_default(dtype),
                                   format);
}

Tensor empty_strided(Sizes sizes, Sizes strides, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<c10::Device> device, optional<bool>) {
  check_is_own(device);
  auto type = c10::dtype_or_default(dtype);
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, kDeviceKeys, type);
}

const Tensor& resize_(const Tensor& self, Sizes sizes, optional<at::MemoryFormat> format) {
  if (self.sizes() != sizes) resize(self, sizes, {});
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;
}

Tensor& set_view(Tensor& self, c10::Storage storage, int64_t offset, Sizes sizes, Sizes strides) {
  TORCH_CHECK(storage.device_type() == kDevice, "A tensor on ", self.device(), " cannot take a host storage");
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  resize(self, sizes, strides);
  return self;
}

Tensor& set_tensor(Tensor& self, const Tensor& source) {
  return set_view(self, source.storage(), source.storage_offset(), source.sizes(), source.strides());
}

Tensor& set_storage(Tensor& self, c10::Storage storage) {
  return set_view(self, storage, 0, {static_cast<int64_t>(storage.nbytes() / self.itemsize())}, {});
}

Tensor& set_nothing(Tensor& self) { return set_tensor(self, self.new_empty({0})); }

void record_stream_of(Tensor& self, c10::Stream stream) { record_stream(self.storage().data_ptr(), stream); }

// As between a CPU and CUDA, `tensor.data = ...` may change the device.
bool can_take_data(const Tensor&, const Tensor&) { return true; }

int64_t end_of(const Tensor& tensor) {
  return at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(),
                                          tensor.storage_offset());
}

}  // namespace

bool on_device(const Tensor& tensor) { return tensor.is_privateuseone(); }

bool is_pinned(const Tensor& tensor) { return tensor.is_cpu() && block_of(tensor); }

// A plain CPU tensor over the same bytes, whose uses are not reported.
Tensor host_view(const Tensor& tensor) {
  if (!on_device(tensor) && !is_pinned(tensor)) return tensor;
  auto options = at::TensorOptions().dtype(tensor.dtype());
  if (tensor.numel() == 0) return at::detail::empty_cpu(tensor.sizes(), options);
  TORCH_CHECK(end_of(tensor) <= tensor.storage().nbytes(), "The tensor's memory has been freed");
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
}

Tensor device_copy(const Tensor& tensor) {
  auto strides =
      tensor.is_non_overlapping_and_dense() ? tensor.strides().vec() : tensor.contiguous().strides().vec();
  auto copy = empty_strided(tensor.sizes(), strides, tensor.scalar_type(), {}, {}, {});
  host_view(copy).copy_(tensor);
  return copy;
}

// No strides means contiguous.
void resize(const Tensor& tensor, Sizes sizes, Sizes strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  strides.empty() ? impl->set_sizes_contiguous(sizes) : impl->set_sizes_and_strides(sizes, strides);
  if (end_of(tensor) > tensor.storage().nbytes()) resize_storage(tensor.storage(), end_of(tensor));
}

void record_stream(const c10::DataPtr& memory, c10::Stream stream) {
  if (auto* block = block_of(memory)) report("stream_recorded", {block->id, block->life, stream.id()});
}

void Accesses::add(const Tensor& tensor, bool writes) {
  auto* block = block_of(tensor);
  if (!block || tensor.numel() == 0) return;
  int64_t start = tensor.storage_offset() * tensor.itemsize();
  numbers.insert(numbers.end(), {block->id, block->life, start, end_of(tensor), writes});
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_);
  library.impl("set_", set_nothing);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_view);
  library.impl("set_.source_Tensor", set_tensor);
  library.impl("record_stream", record_stream_of);
  library.impl("_has_compatible_shallow_copy_type", can_take_data);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("unfold", at::native::unfold);
  library.impl("view", at::native::view);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", can_take_data);
}

}  // namespace simulated
