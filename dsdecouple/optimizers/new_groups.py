"""Checks of a parameter group that is about to be added. Importing this does not import DeepSpeed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from dsdecouple.errors import UnsupportedError


def tensors_of(param_group: Any) -> list[Tensor]:
    """The tensors of a group, which torch has yet to check."""
    params = param_group.get("params") if isinstance(param_group, Mapping) else None
    if isinstance(params, Iterator):
        params = param_group["params"] = list(params)
    entries = params if isinstance(params, Iterable) and not isinstance(params, Tensor) else [params]
    unnamed = (each[-1] if isinstance(each, tuple) else each for each in entries)
    return [each for each in unnamed if isinstance(each, Tensor)]


def require_inside(models: Sequence[nn.Module], params: Iterable[Tensor]) -> None:
    if set(params).difference(*(model.parameters() for model in models)):
        raise UnsupportedError(
            "DeepSpeed would never reduce the gradient of a tensor that is not in the optimizer's model. "
            "Register it there as an nn.Parameter, before the optimizer gets it."
        )
