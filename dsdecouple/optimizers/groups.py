"""Controls which tensors an optimizer, and any that it wraps, finds in its groups and its parameters."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from dsdecouple.backend.params import as_in_stock, assign_grad, hide_partitions, native_grads

_is_borrowing = ContextVar("is_borrowing", default=False)


def nested(optimizer: Any) -> list[Any]:
    """The optimizer, and all that it wraps."""
    found = [optimizer]
    for outer in found:
        for value in vars(outer).values():
            items = value.values() if isinstance(value, dict) else value
            for item in items if isinstance(value, dict | list | tuple) else [value]:
                if isinstance(item, Optimizer) and not any(item is known for known in found):
                    found.append(item)
    return found


class Groups:
    """An optimizer's parameter groups, which can be filled with all or some of the model's parameters.

    `params` is what each group had before DeepSpeed put master weights there.
    """

    def __init__(self, optimizer: Any, params: Sequence[Sequence[Tensor]]) -> None:
        self.optimizer, self.params = optimizer, params
        outer = {id(group): own for group, own in zip(optimizer.param_groups, params, strict=False)}
        # By position, since a load replaces the groups.
        self._groups = [
            (each, position, list(outer.get(id(group), group["params"])), group.get("param_names"))
            for each in nested(optimizer)
            for position, group in enumerate(each.param_groups)
        ]
        self._places: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for number, (_, _, own, _) in enumerate(self._groups):
            for place, param in enumerate(own):
                self._places[id(param)].append((number, place))

    def use_all_params(self) -> None:
        for each, position, own, names in self._groups:
            _fill(each.param_groups[position], list(own), names)

    def use_only_params(self, params: Iterable[Tensor]) -> None:
        chosen = defaultdict(list)
        for number, place in sorted(found for param in params for found in self._places[id(param)]):
            chosen[number].append(place)
        for number, (each, position, own, names) in enumerate(self._groups):
            places = chosen[number]
            _fill(
                each.param_groups[position],
                [own[at] for at in places],
                names and [names[at] for at in places],
            )


def set_group_params(optimizer: Any, tensors: Iterable[Iterable[Tensor]]) -> None:
    """Put other tensors than the model's in the groups."""
    for group, own in zip(optimizer.param_groups, tensors, strict=False):
        group["params"] = list(own)


def _fill(group: dict[str, Any], params: list[Tensor], names: list[str] | None) -> None:
    group["params"] = params
    if names is not None:
        group["param_names"] = names


@contextmanager
def borrowed(params: Iterable[Tensor]) -> Iterator[None]:
    """Empty these parameters for the block, so that `lend()` can give them other data, and then restore them.

    An optimizer gets the model's own `Parameter` objects, since it may go by their identity or attributes.
    """
    params = list(params)
    with as_in_stock(params), native_grads:
        saved = [(param, param.data, param.grad) for param in params]
        restore_partitions = hide_partitions(params)
        token = _is_borrowing.set(True)
        try:
            for param in params:
                take_back(param)
            yield
        finally:
            _is_borrowing.reset(token)
            restore_partitions()
            for param, data, grad in saved:
                lend(param, data, grad)


def is_borrowing() -> bool:
    """Whether an optimizer's code is running on whole tensors, in which case `.grad` is the gradient."""
    return _is_borrowing.get()


def lend(param: Tensor, data: Tensor, grad: Tensor | None) -> None:
    param.grad, param.data = None, data
    assign_grad(param, grad)


def lend_each(params: Iterable[Tensor], tensors: Iterable[tuple[Tensor, Tensor | None]]) -> None:
    for param, (data, grad) in zip(params, tensors, strict=True):
        lend(param, data, grad)


def take_back(param: Tensor) -> Tensor:
    """Empty a parameter, and return the data that the optimizer has left in it."""
    data = param.data
    lend(param, data.new_empty(0), None)
    return data
