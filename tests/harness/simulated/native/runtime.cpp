// The device, its streams and its events, as torch and autograd's engine see them.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device.h"

namespace simulated {
namespace {

constexpr c10::DeviceIndex kDeviceCount = 8;
c10::DeviceIndex own_index = 0;  // A process uses one device.
std::atomic<c10::StreamId> last_stream_id = 0;
thread_local c10::StreamId current_stream_id = 0;

c10::Stream stream_with(c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, own_device(), id); }

// An event is the number under which Python keeps it.
int64_t number_of(void* event) { return reinterpret_cast<intptr_t>(event); }

struct Runtime : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return kDevice; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return own_device(); }
  Device exchangeDevice(Device) const override { return own_device(); }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}

  Stream getStream(Device) const override { return current_stream(); }
  Stream getDefaultStream(Device) const override { return stream_with(0); }
  Stream getNewStream(Device, int) const override { return new_stream(); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return new_stream(); }
  Stream exchangeStream(Stream stream) const override {
    return stream_with(std::exchange(current_stream_id, stream.id()));
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const Stream& stream) const override {
    record_stream(memory, stream);
  }

  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(report("event_recorded", {stream.id()}).toInt());
  }
  void block(void* event, const Stream& stream) const override {
    report("stream_waited", {stream.id(), number_of(event)});
  }
  bool queryEvent(void* event) const override { return report("event_queried", {number_of(event)}).toBool(); }
  double elapsedTime(void*, void*, c10::DeviceIndex) const override { return 1; }

  void synchronizeEvent(void* event) const override { report("event_synchronized", {number_of(event)}); }
  void synchronizeStream(const Stream& stream) const override {
    report("stream_synchronized", {stream.id()});
  }
  void synchronizeDevice(c10::DeviceIndex) const override { report("device_synchronized", {}); }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Runtime);

void set_device(int64_t index) { own_index = index; }

}  // namespace

c10::Device own_device() { return {kDevice, own_index}; }
c10::Stream current_stream() { return stream_with(current_stream_id); }
c10::Stream new_stream() { return stream_with(++last_stream_id); }

IValue report(const std::string& what, Stack arguments) {
  auto op = c10::Dispatcher::singleton().findSchemaOrThrow(("simulated::" + what).c_str(), "");
  op.redispatchBoxed(kHostKernel, &arguments);
  return arguments.empty() ? IValue() : arguments[0];
}

TORCH_LIBRARY_FRAGMENT(simulated, library) { library.def("set_device", set_device); }

}  // namespace simulated
