"""DeepSpeed's view of the device: its CPU accelerator, with CUDA's answers wherever the two differ."""

import functools

import torch
from deepspeed.accelerator.abstract_accelerator import DeepSpeedAccelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

from tests.harness.simulated import module
from tests.harness.simulated.collectives import BACKEND


def _maker(dtype):
    return staticmethod(functools.partial(torch.tensor, dtype=dtype, device=module.NAME))


class Accelerator(CPU_Accelerator):
    Stream, Event = module.Stream, module.Event
    stream = staticmethod(module.stream)
    default_stream = staticmethod(module.default_stream)
    current_device = staticmethod(module.current_device)
    device = staticmethod(module.device)

    BFloat16Tensor, HalfTensor = _maker(torch.bfloat16), _maker(torch.float16)
    FloatTensor, DoubleTensor = _maker(torch.float32), _maker(torch.float64)
    ByteTensor, IntTensor, LongTensor = _maker(torch.uint8), _maker(torch.int32), _maker(torch.int64)

    _torch_pins_host_memory = True
    pin_memory = DeepSpeedAccelerator.pin_memory

    def __init__(self):
        super().__init__()
        self._name, self._communication_backend_name = module.NAME, BACKEND

    def is_synchronized_device(self):
        return False

    def device_name(self, device_index=None):
        return module.NAME if device_index is None else f"{module.NAME}:{device_index}"

    def current_device_name(self):
        return self.device_name(self.current_device())

    def on_accelerator(self, tensor):
        return tensor.device.type == module.NAME

    def current_stream(self, device_index=None):
        return module.current_stream()

    def synchronize(self, device_index=None):
        module.synchronize()

    def set_rng_state(self, new_state, device_index=None):
        module.set_rng_state(new_state)

    def is_fp16_supported(self):
        return True

    def get_rss(self):
        return 1  # Only logged, and slow to read.

    def _torch_pin_memory(self, tensor):
        return tensor.pin_memory()

    def _torch_empty_pinned(self, tensor, shape):
        return tensor.new_empty(shape, pin_memory=True)
