"""Makes the optimizers that Lightning and Fabric hand to the loop look like the user's own."""

from collections.abc import Iterator, MutableMapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from dsdecouple.integrations.core.user_optimizer import check_can_load, refuse_group
from dsdecouple.integrations.lightning.assembly import assembly_with, engine_behind


def wrap_optimizer(stock: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Around the constructor of `LightningOptimizer` and of Fabric's, which make a class for each object."""
    stock(*args, **kwargs)
    engine = engine_behind(wrapper)
    if engine is None:
        return
    optimizer, inner = wrapper.optimizer, engine.basic_optimizer

    def zero_grad(_self: object, *args: Any, **kwargs: Any) -> None:
        optimizer.zero_grad(*args, **kwargs)  # The inherited method would go past the engine.

    def load_state_dict(_self: object, state_dict: Any, *args: Any, **kwargs: Any) -> None:
        remedy = "Use Lightning's checkpoints, or load torch's state before the set-up."
        check_can_load(engine, state_dict, remedy)
        optimizer.load_state_dict(state_dict, *args, **kwargs)

    bases: tuple[type, ...] = (type(wrapper),)
    members: dict[str, Any] = {"zero_grad": zero_grad, "load_state_dict": load_state_dict}
    if not isinstance(wrapper, Optimizer) and isinstance(inner, Optimizer):
        bases += (Optimizer,)  # torch's schedulers insist on it.
        members["defaults"] = inner.defaults
    given = assembly_with(engine).optimizers.get(engine)
    if engine.optimizer is not (given.source if given else inner):
        members["add_param_group"] = refuse_group
        if given is not None:
            members["param_groups"] = [_Group(given.source, *each) for each in enumerate(given.groups)]
    wrapper.__class__ = type(type(wrapper).__name__, bases, members)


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
