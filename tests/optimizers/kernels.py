"""DeepSpeed's FusedLion and FusedLamb, with stand-ins for their CUDA kernels and launchers."""

import types
from unittest import mock

import torch
from deepspeed.ops.lamb import fused_lamb
from deepspeed.ops.lion import fused_lion

from tests.harness.models import groups_of

TENSORS_IN_A_LAUNCH = 48


def multi_tensor_apply(lists, kernel, longest):
    """apex's launcher. It decides on a launch within the loop over a tensor's chunks."""
    waiting = []
    for number, tensors in enumerate(zip(*lists, strict=True), 1):
        assert len(waiting) < TENSORS_IN_A_LAUNCH, "It writes past its table of tensors."
        assert tensors[0].numel() <= longest, "The size overflows an int."
        waiting.append(tensors)
        if tensors[0].numel() and (len(waiting) == TENSORS_IN_A_LAUNCH or number == len(lists[0])):
            while waiting:
                kernel(*waiting.pop())


def lion(kind=fused_lion.FusedLion, groups=groups_of, longest=2**31 - 1):
    def multi_tensor_lion(_chunk, _flag, lists, lr, beta1, beta2, _step, decay):
        def kernel(grad, param, momentum):  # With tanh for the sign, which rounding could flip.
            param.mul_(1 - lr * decay).sub_(momentum.lerp(grad, 1 - beta1).mul(8).tanh(), alpha=lr)
            momentum.lerp_(grad, 1 - beta2)

        with torch._C.DisableTorchFunction():  # Python does not see what compiled code does.
            multi_tensor_apply(lists, kernel, longest)

    return _with_extension(fused_lion, "FusedLionBuilder", multi_tensor_lion, kind, groups)


def lamb(kind=fused_lamb.FusedLamb, **options):
    def lamb(param, _copy, first, second, grad, lr, beta1, beta2, most, least, eps, *_):
        with torch._C.DisableTorchFunction():
            update = first.lerp_(grad, 1 - beta1) / (second.lerp_(grad.square(), 1 - beta2).sqrt() + eps)
            ratio = (param.norm() / update.norm()).nan_to_num(1.0).clamp(least, most)
            param.sub_(ratio * update, alpha=lr)
            return ratio.view(1)

    return _with_extension(fused_lamb, "FusedLambBuilder", lamb, kind, groups_of, eps=1e-2, **options)


def _with_extension(module, builder, function, kind, groups, **options):
    extension = types.ModuleType("extension")
    setattr(extension, function.__name__, function)

    def make(model):
        with mock.patch.object(module, builder, return_value=types.SimpleNamespace(load=lambda: extension)):
            return kind(groups(model), lr=0.02, **options)

    return make
