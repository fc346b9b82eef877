"""Gives the program's optimizer to DeepSpeed, which would lose some of its groups and all of its state."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NoReturn

from torch import nn
from torch.optim import Optimizer

from dsdecouple.backend.param_groups import share_groups
from dsdecouple.errors import UnsupportedError, cannot_add_group
from dsdecouple.optimizers import hooks
from dsdecouple.optimizers.kinds import CHOSEN, SPARED
from dsdecouple.optimizers.methods import own_methods
from dsdecouple.optimizers.outside import OutsideTensors
from dsdecouple.optimizers.parts import narrowed, shallow_copy
from dsdecouple.optimizers.states import has_stepped
from dsdecouple.overrides import intercept
from dsdecouple.state import registry

_IS_SPENT = "_dsdecouple_is_spent"


class UserOptimizer:
    """Pass `optimizer` to DeepSpeed, and call `finish()` after the engine's first phase call.

    DeepSpeed deletes empty groups, which shifts those that loops and schedulers know by position, and
    ZeRO-1 and 2 fail on a frozen one. It then gets a copy that shares the other groups with `source`.
    """

    def __init__(self, source: Optimizer, module: nn.Module, config: Mapping[str, Any]) -> None:
        self.source = self.optimizer = source
        self.groups: list[list[Any]] = [list(group["params"]) for group in source.param_groups]
        """What each group held before DeepSpeed flattened it."""
        self.param_groups = [_Group(source, *each) for each in enumerate(self.groups)]
        inside = set(map(id, module.parameters()))
        others = [param for params in self.groups for param in params if id(param) not in inside]
        self.outside = OutsideTensors(source, set(map(id, others))) if others else None
        takes_frozen = config.get("zero_optimization", {}).get("stage") not in (1, 2)
        self.positions = [
            position
            for position, params in enumerate(self.groups)
            if any(id(param) in inside and (takes_frozen or param.requires_grad) for param in params)
        ] or list(range(len(self.groups)))
        if others:
            vars(source)[_IS_SPENT] = True
            for position in self.positions:
                source.param_groups[position].update(narrowed(source.param_groups[position], inside))
            for param in others:
                source.state.pop(param, None)
        self._state = {param: state for param, state in source.state.items() if has_stepped(state)}
        vars(source)[SPARED] = True
        if len(self.positions) < len(self.groups):
            self.optimizer = shallow_copy(source, [source.param_groups[at] for at in self.positions])

    def finish(self, engine: Any) -> None:
        controller = registry.controller_of(engine)
        inner, view = controller.store.inner_optimizer, controller.view  # For Adagrad, ZeRO has made another.
        if inner is not self.source:
            share_groups(self.source, inner, self.positions)
            vars(self.source)["_opt_called"] = True  # Or a scheduler warns that it is ahead of its optimizer.
        if engine.basic_optimizer is not self.source:
            for name in ("step", "zero_grad", *own_methods(self.source)):
                intercept(self.source, name, _forwarding(engine.basic_optimizer, name))
            intercept(self.source, "add_param_group", refuse_group)
            hooks.share(self.source, engine.basic_optimizer)
        if view is not None:
            vars(self.source).update({_IS_SPENT: True, CHOSEN: view.choice})
            if type(view.optimizer) is not type(self.source):  # Accelerate has put CPUAdam in its place.
                view.adopt(self._state)
            if "state" in vars(self.source):
                self.source.state = view.optimizer.state
        elif self._state:
            inner.load_state_dict(inner.state_dict())  # Moves it to where the engine has put the model.
        self._state = {}


class _Group(MutableMapping[str, Any]):
    """A parameter group with the module's parameters, where DeepSpeed has put its flat partitions."""

    def __init__(self, optimizer: Any, position: int, params: list[nn.Parameter]) -> None:
        self._optimizer = optimizer
        self._position = position
        self._params = params

    @property
    def _options(self) -> dict[str, Any]:
        # Looked up each time, since loading a checkpoint replaces the groups.
        options: dict[str, Any] = self._optimizer.param_groups[self._position]
        return options

    def __getitem__(self, key: str) -> Any:
        return tuple(self._params) if key == "params" else self._options[key]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise TypeError("DeepSpeed cannot change an optimizer's parameters. Set up a new optimizer.")
        self._options[key] = value

    def __delitem__(self, key: str) -> None:
        del self._options[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)


def check_is_unused(optimizer: object) -> None:
    if vars(optimizer).get(_IS_SPENT):
        raise UnsupportedError(
            "This optimizer has been given to DeepSpeed before, and its groups no longer hold the parameters "
            "that it was made with. Make a new optimizer."
        )


def check_can_load(engine: Any, state_dict: object, remedy: str) -> None:
    """ZeRO's optimizers take a list with every rank's shard, and fail on anything else with a KeyError."""
    if (controller := registry.find(engine)) is not None and controller.outside is not None:
        raise UnsupportedError(
            f"optimizer.load_state_dict() would miss the optimizer's tensors outside the model. {remedy}"
        )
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


def _forwarding(target: Optimizer, name: str) -> Callable[..., Any]:
    return lambda _original, *args, **kwargs: getattr(target, name)(*args, **kwargs)
