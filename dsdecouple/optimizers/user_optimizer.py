"""Gives the program's optimizer to DeepSpeed, which would lose some of its groups and all of its state."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from dsdecouple.backend.lifetime import has_wrapper
from dsdecouple.backend.param_groups import share_groups
from dsdecouple.backend.params import full_shape
from dsdecouple.errors import UnsupportedError, cannot_add_group
from dsdecouple.overrides import intercept
from dsdecouple.shards import Master
from dsdecouple.state import registry

_HOLDS_MASTERS = "_dsdecouple_holds_masters"
# By name, since beside a parameter without dimensions these look like its moments.
_COUNTERS = ("step", "mu_product", "mu", "eta")


class UserOptimizer:
    """Pass `optimizer` to DeepSpeed, and call `finish()` after the engine's first phase call.

    DeepSpeed deletes empty groups, which shifts those that loops and schedulers know by position, and
    ZeRO-1 and 2 fail on a frozen one. It then gets a copy that shares the other groups with `source`.
    """

    def __init__(self, source: Optimizer, config: Mapping[str, Any]) -> None:
        self.source = self.optimizer = source
        self.groups: list[list[Any]] = [list(group["params"]) for group in source.param_groups]
        """What each group held before DeepSpeed flattened it."""
        takes_frozen = config.get("zero_optimization", {}).get("stage") not in (1, 2)
        self.positions = [
            position
            for position, params in enumerate(self.groups)
            if any(takes_frozen or param.requires_grad for param in params)
        ] or list(range(len(self.groups)))
        self._state = {param: state for param, state in source.state.items() if _has_stepped(state)}
        if len(self.positions) < len(self.groups):
            self.optimizer = shallow_copy(source, [source.param_groups[at] for at in self.positions])

    def finish(self, engine: Any) -> None:
        inner = registry.controller_of(engine).store.inner_optimizer  # For Adagrad, ZeRO has made another.
        if inner is not self.source:
            share_groups(self.source, inner, self.positions)
            vars(self.source)["_opt_called"] = True  # Or a scheduler warns that it is ahead of its optimizer.
        if engine.basic_optimizer is not self.source:
            intercept(self.source, "step", _forwarding(engine.basic_optimizer, "step"))
            intercept(self.source, "zero_grad", _forwarding(engine.basic_optimizer, "zero_grad"))
            intercept(self.source, "add_param_group", refuse_group)
        if has_wrapper(engine):
            vars(self.source)[_HOLDS_MASTERS] = True
            self._partition_state(engine)
        elif self._state:
            inner.load_state_dict(inner.state_dict())  # Moves it to where the engine has put the model.
        self._state = {}

    def _partition_state(self, engine: Any) -> None:
        """From a program that has loaded or stepped its optimizer beforehand."""
        if not self._state:
            return
        for param in self._state:
            self.source.state.pop(param, None)
        store = registry.controller_of(engine).store
        for master in store.masters:
            states = {index: self._state.get(store.params[index]) for index in master.indices}
            merged = _merge(master, {i: state for i, state in states.items() if state}, store.params)
            stepping = store.optimizer_of(master)
            if "step" in merged and type(stepping) is not type(self.source):
                count = int(merged["step"])  # torch keeps it in a tensor, and DeepSpeedCPUAdam does not.
                is_torchs = isinstance(stepping, torch.optim.Adam)
                merged["step"] = torch.tensor(float(count), device="cpu") if is_torchs else count
            if merged:
                stepping.state[master.tensor] = merged


def check_is_unused(optimizer: object) -> None:
    if vars(optimizer).get(_HOLDS_MASTERS):
        raise UnsupportedError(
            "This optimizer has been given to DeepSpeed before, and holds that engine's master weights in "
            "place of the model's parameters. Make a new optimizer."
        )


def check_can_load(engine: Any, state_dict: object, remedy: str) -> None:
    """ZeRO's optimizers take a list with every rank's shard, and fail on anything else with a KeyError."""
    if (
        engine.zero_optimization()
        and isinstance(state_dict, Mapping)
        and engine.global_rank not in state_dict
    ):
        raise UnsupportedError(
            f"optimizer.load_state_dict() does not work under ZeRO, where each rank has a shard. {remedy}"
        )


def refuse_group(*_args: object, **_kwargs: object) -> NoReturn:
    raise cannot_add_group()


def shallow_copy(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    copied = object.__new__(type(optimizer))
    # Not copy.copy(), which keeps only the attributes of torch's base class.
    vars(copied).update({key: value for key, value in vars(optimizer).items() if key != "step"})
    copied.param_groups = groups
    return copied


def _forwarding(target: Optimizer, name: str) -> Callable[..., Any]:
    return lambda _original, *args, **kwargs: getattr(target, name)(*args, **kwargs)


def _has_stepped(state: Mapping[str, Any]) -> bool:
    return bool(state) and bool(state.get("step", 1))


def _merge(master: Master, states: Mapping[int, Mapping[str, Any]], params: Any) -> dict[str, Any]:
    """The state of a master tensor, from that of the parameters that it stands for."""
    merged: dict[str, Any] = {}
    # A master has one step count. The last state's, and so the highest, stays.
    for index in sorted(states, key=lambda index: float(states[index].get("step", 0))):
        for key, value in states[index].items():
            if not isinstance(value, Tensor):
                merged[key] = value if value is not None else merged.get(key)
            elif key in _COUNTERS:
                merged[key] = value.clone()
            elif value.shape != full_shape(params[index]):
                raise UnsupportedError(
                    f"The optimizer already has a state, and DeepSpeed cannot partition its {key!r}, which "
                    "is not shaped like its parameter. Start with a new optimizer."
                )
            elif merged.get(key) is None:
                merged[key] = torch.zeros_like(master.tensor, memory_format=torch.contiguous_format)
    for slot in master.slots:
        for key, value in _moments(states.get(slot.index, {})):
            part = value.reshape(-1).narrow(0, slot.start, slot.numel)
            merged[key].view(-1).narrow(0, slot.offset, slot.numel).copy_(part)
    return merged


def _moments(state: Mapping[str, Any]) -> Iterable[tuple[str, Tensor]]:
    return ((key, each) for key, each in state.items() if isinstance(each, Tensor) and key not in _COUNTERS)
