"""Measures and groups gradient norms for the callbacks. It imports no DeepSpeed, so DDP scripts need none."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from dsdecouple import activation
from dsdecouple.errors import UnsupportedError


class NormLogger:
    """The base of each `GradNormLogger`: its settings, and the grouping of norms into metrics."""

    def __init__(self, every: int = 10, per: Literal["layer", "tensor"] = "layer") -> None:
        """Log the 2-norms of the gradient as `grad_norm/<name>`.

        Args:
            every: At each update whose number is a multiple of this.
            per: "tensor" for each trained parameter. "layer" for each element of the outermost numbered
                container, such as `model.layers.3`, and outside those for each module.
        """
        if isinstance(every, bool) or not isinstance(every, int):
            raise TypeError(f"every must be a whole number of updates, not {every!r}.")
        if every < 1:
            raise ValueError(f"every must be at least 1, not {every}.")
        if per not in ("layer", "tensor"):
            raise ValueError(f'per must be "layer" or "tensor", not {per!r}.')
        self.every, self.per = every, per

    def _metrics(self, norms: Mapping[str, float]) -> dict[str, float]:
        groups = defaultdict(list)
        for name, norm in norms.items():
            groups[name if self.per == "tensor" else _layer_of(name)].append(norm)
        return {f"grad_norm/{name}": math.hypot(*own) for name, own in groups.items()}


@torch.no_grad()
def measure(
    named: Iterable[tuple[str, Tensor]], engines: Iterable[Any], scaler: torch.amp.GradScaler | None
) -> dict[str, float]:
    """Each trained parameter's gradient norm by name, in one collective for each engine.

    What none of them trains has been averaged into `.grad` already.
    """
    params = {name: param for name, param in named if param.requires_grad}
    found: dict[Tensor, float] = {}
    for engine in engines:
        own = dict(engine.module.named_parameters())
        found.update(_on_host({own[name]: norm for name, norm in engine.grad_norms().items()}))
    grads = {each: each.grad for each in params.values() if each not in found and each.grad is not None}
    if any(isinstance(grad, DTensor) for grad in grads.values()):
        raise sharded_otherwise()
    scale = 1.0 if scaler is None else scaler.get_scale()
    norms = _on_host({param: _norm(grad) for param, grad in grads.items()})
    found.update((param, norm / scale) for param, norm in norms.items())
    return {name: found.get(param, 0.0) for name, param in params.items()}


def require_opt_in(name: str) -> None:
    if not activation.is_enabled(name):
        raise UnsupportedError(
            f"GradNormLogger needs the {name} opt-in on DeepSpeed, whose own step leaves no moment between "
            f'the backward and the clip. Set DSDECOUPLE=1, or call dsdecouple.enable("{name}") first.'
        )


def sharded_otherwise() -> UnsupportedError:
    return UnsupportedError(
        "GradNormLogger cannot measure gradients that FSDP or tensor parallelism has sharded. It runs on one "
        "device, on DDP and on DeepSpeed. Leave it out of this run."
    )


def _layer_of(name: str) -> str:
    *modules, _ = name.split(".")
    numbered = next((at for at, part in enumerate(modules) if part.isdigit()), len(modules))
    return ".".join(modules[: numbered + 1]) or name


def _norm(grad: Tensor) -> Tensor:
    values = grad.coalesce().values() if grad.is_sparse else grad
    dtype = torch.promote_types(values.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(values, dtype=dtype)
    return norm


def _on_host(norms: Mapping[Tensor, Tensor]) -> dict[Tensor, float]:
    """The norms as Python floats, with one host sync."""
    if not norms:
        return {}
    device = next(iter(norms.values())).device
    values = torch.stack([norm.to(device, torch.float32) for norm in norms.values()]).tolist()
    return dict(zip(norms, values, strict=True))
