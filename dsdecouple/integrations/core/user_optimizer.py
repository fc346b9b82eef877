"""Gives the program's optimizer to DeepSpeed, which would lose some of its groups and all of its state."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

from torch import nn
from torch.optim import Optimizer

from dsdecouple.backend.param_groups import keep_groups
from dsdecouple.errors import UnsupportedError
from dsdecouple.integrations.core.stand_ins import Group, JointState
from dsdecouple.optimizers import hooks, positions
from dsdecouple.optimizers.kinds import CHOSEN, SKIPS_DUMMY_STEP
from dsdecouple.optimizers.methods import own_methods
from dsdecouple.optimizers.outside import OutsideTensors
from dsdecouple.optimizers.parts import narrowed, shallow_copy
from dsdecouple.optimizers.states import has_stepped
from dsdecouple.overrides import Stock, intercept
from dsdecouple.state import registry

_IS_SPENT = "_dsdecouple_is_spent"


class UserOptimizer:
    """The program's optimizer, `source`, and the `optimizer` that DeepSpeed gets in its place.

    Call `finish()` after the engine's first phase call. DeepSpeed deletes empty groups, which shifts those
    that loops and schedulers know by position. It then gets a copy that shares the other groups with
    `source`. It gets no tensor outside the module either. `source` keeps those, in groups that stand in for
    the copy's.
    """

    def __init__(self, source: Optimizer, module: nn.Module) -> None:
        positions.note(source)
        inside = set(map(id, module.parameters()))
        others = {id(param) for group in source.param_groups for param in group["params"]} - inside
        self.source = self._inside = source
        self.outside = OutsideTensors(source, others) if others else None
        if others:
            self._inside = shallow_copy(
                source, [group | narrowed(group, inside) for group in source.param_groups]
            )
            self._inside.state = defaultdict(
                dict, {p: own for p, own in source.state.items() if id(p) in inside}
            )
        self.param_groups: list[Any] = [Group(self._inside, *each) for each in enumerate(source.param_groups)]
        groups = self._inside.param_groups
        self.positions = [at for at, group in enumerate(groups) if group["params"]] or [*range(len(groups))]
        self._state = dict(self._inside.state) if any(map(has_stepped, self._inside.state.values())) else {}
        self.optimizer = self._inside
        self._is_stood_in_for = False
        vars(self._inside)[SKIPS_DUMMY_STEP] = True
        if len(self.positions) < len(groups):
            self.optimizer = shallow_copy(self._inside, [groups[at] for at in self.positions])

    def finish(self, engine: Any) -> None:
        controller, source = registry.controller_of(engine), self.source
        inner, view = controller.store.inner_optimizer, controller.view  # For Adagrad, ZeRO has made another.
        if inner is not self._inside:
            keep_groups(inner)
        if inner is not source:
            vars(source)["_opt_called"] = True  # Or a scheduler warns that it is ahead of its optimizer.
        self._is_stood_in_for = engine.basic_optimizer is not source
        if self._is_stood_in_for:
            for name in ("step", "zero_grad", "add_param_group", *own_methods(source)):
                intercept(source, name, _forwarding(engine.basic_optimizer, name))
            hooks.share(source, engine.basic_optimizer)
        intercept(engine.basic_optimizer, "add_param_group", self._add_param_group)
        if view is not None:
            vars(source).update({_IS_SPENT: True, CHOSEN: view.choice})
            if type(view.optimizer) is not type(source):  # Accelerate has put CPUAdam in its place.
                view.adopt(self._state)
            if "state" in vars(source):
                source.state = view.optimizer.state
        elif self._state:
            inner.load_state_dict(inner.state_dict())  # Moves it to where the engine has put the model.
        self._state = {}
        if self.outside is not None:
            controller.outside_given(self.outside)
            state = JointState(engine.basic_optimizer, self.outside)
            vars(source).update({_IS_SPENT: True, "param_groups": self.param_groups, "state": state})
            for name in ("state_dict", "load_state_dict"):
                intercept(source, name, partial(_refuse_state_dict, name))

    def _add_param_group(self, stock: Stock, param_group: dict[str, Any]) -> None:
        """Add a group to the engine's optimizer, and to each that it stands in for."""
        stock(param_group)
        position = len(self.param_groups)
        self.positions.append(position)
        for optimizer in (self.optimizer, self._inside):
            if optimizer.param_groups[-1] is not param_group:
                param_group.update(optimizer.defaults | param_group)
                optimizer.param_groups.append(param_group)
        self.param_groups.append(Group(self._inside, position, param_group))

    def require_known_groups(self) -> None:
        """Raise if the program has changed the groups of `source` where the engine does not see it."""
        if not self._is_stood_in_for:
            return
        groups = self._inside.param_groups
        dropped = (group for position, group in enumerate(groups) if position not in self.positions)
        if (
            len(groups) != len(self.param_groups)
            or len(self.source.param_groups) != len(groups)
            or any(group["params"] for group in dropped)
        ):
            raise UnsupportedError(
                "The optimizer's list of groups has been edited, or a group that was empty at the set-up "
                "has been given parameters. Undo that, and call optimizer.add_param_group()."
            )

    @property
    def has_groups_outside(self) -> bool:
        """Whether DeepSpeed's optimizer lacks a group with tensors outside the model.

        A scheduler that is made for that optimizer lacks it too.
        """
        return self.outside is not None and not set(self.positions).issuperset(self.outside.positions)


def check_is_unused(optimizer: object) -> None:
    if vars(optimizer).get(_IS_SPENT):
        raise UnsupportedError(
            "This optimizer has been given to DeepSpeed before, and its groups no longer hold the parameters "
            "that it was made with. Make a new optimizer."
        )


def check_can_load(engine: Any, state_dict: object, remedy: str) -> None:
    """Refuse a state dict that this engine's optimizer cannot load.

    ZeRO's optimizers take a list with every rank's shard, and fail on anything else with a KeyError.
    """
    if (controller := registry.find(engine)) is not None and controller.outside is not None:
        _refuse_state_dict("load_state_dict")
    if (
        engine.zero_optimization()
        and isinstance(state_dict, Mapping)
        and engine.global_rank not in state_dict
    ):
        raise UnsupportedError(
            f"optimizer.load_state_dict() does not work under ZeRO, where each rank has a shard. {remedy}"
        )


def _refuse_state_dict(name: str, *_args: object, **_kwargs: object) -> NoReturn:
    raise UnsupportedError(
        f"optimizer.{name}() would miss the optimizer's tensors outside the model. Use the framework's "
        "checkpoints, or load torch's state before the set-up."
    )


def _forwarding(target: Optimizer, name: str) -> Callable[..., Any]:
    return lambda _original, *args, **kwargs: getattr(target, name)(*args, **kwargs)
