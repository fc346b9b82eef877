"""Makes Accelerate and Lightning take the device as they take a GPU, once they are imported."""

from types import SimpleNamespace

import torch
import wrapt

from tests.harness.simulated import module
from tests.harness.simulated.module import NAME

_LIGHTNINGS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


def register():
    wrapt.register_post_import_hook(_teach_accelerate, "accelerate.state")
    wrapt.register_post_import_hook(_teach_safetensors, "safetensors.torch")
    for package in _LIGHTNINGS:
        wrapt.register_post_import_hook(_teach_lightning, f"{package}.accelerators")
        wrapt.register_post_import_hook(_teach_lightnings_ddp, f"{package}.strategies.ddp")


def _teach_accelerate(state):
    def prepare_backend(_self, cpu=False, *_args):
        assert not cpu, "the simulated backend takes no host tensors"
        return "nccl", state.DistributedType.MULTI_GPU

    def set_device(self):
        self.device = torch.device(NAME, module.current_device())

    state.PartialState._prepare_backend = prepare_backend
    state.PartialState.set_device = set_device


def _teach_safetensors(safetensors):
    load_file = safetensors.load_file

    def load_through_the_host(filename, device="cpu", **options):
        return {name: tensor.to(device) for name, tensor in load_file(filename, **options).items()}

    safetensors.load_file = load_through_the_host


def _teach_lightning(accelerators):
    class Simulated(accelerators.CPUAccelerator):
        def setup_device(self, device):
            assert device.type == NAME

        @staticmethod
        def get_parallel_devices(devices):
            return [torch.device(NAME, index) for index in range(devices)]

        @staticmethod
        def name():
            return NAME

    registry = getattr(accelerators, "AcceleratorRegistry", None) or accelerators.ACCELERATOR_REGISTRY
    registry.register(NAME, Simulated)


def _teach_lightnings_ddp(ddp):
    """It wraps the model on a new stream of `torch.cuda`, and never waits for it. The oracle gets none."""

    class Torch(wrapt.ObjectProxy):
        cuda = SimpleNamespace(Stream=lambda: None, stream=module.stream)

    ddp.torch = Torch(torch)
