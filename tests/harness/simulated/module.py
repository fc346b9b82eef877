"""`torch.sim`: what torch and the libraries ask of `torch.cuda`."""

import contextlib

import torch

NAME = "sim"

Stream, Event = torch.Stream, torch.Event
current_stream = torch.accelerator.current_stream
synchronize = torch.accelerator.synchronize
empty_cache = torch.accelerator.empty_cache


def is_available():
    return True


def is_initialized():
    return True


def _lazy_init():
    """Without it, torch 2.10 takes the device for unused, and its `synchronize()` does nothing."""


def _is_in_bad_fork():
    return False


def device_count():
    return 8


def current_device():
    return torch.accelerator.current_device_index()


def set_device(_device):
    """A rank keeps the one that it was given."""


def device(_device):
    return contextlib.nullcontext()


def default_stream(_device=None):
    device_type = torch._C._autograd.DeviceType.PrivateUse1.value
    return torch.Stream(stream_id=0, device_index=current_device(), device_type=device_type)


@contextlib.contextmanager
def stream(chosen):
    before = current_stream()
    torch.accelerator.set_stream(before if chosen is None else chosen)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def manual_seed_all(_seed):
    """The device draws from the host's generator."""


def get_rng_state(_device=None):
    return torch.get_rng_state()


def set_rng_state(state, _device=None):
    torch.set_rng_state(state)
