"""The groups of the program's optimizer, which DeepSpeed rewrites, or in whose place another one steps."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from dsdecouple.backend.params import has_partition
from dsdecouple.backend.precision import weights_dtype
from dsdecouple.errors import UnsupportedError
from dsdecouple.overrides import Stock

_GIVEN, _KEEPS_GROUPS = "_dsdecouple_given_groups", "_dsdecouple_keeps_groups"
OUTSIDE = "an optimizer with parameters outside the model, which DeepSpeed never reduces"
REGISTER = "Register them in the model, or set the optimizer up through Accelerate or Lightning."


def note_groups(stock: Stock, engine: Any, optimizer: Any) -> Any:
    """Remember the optimizer's groups, just before DeepSpeed wraps it and drops its frozen parameters."""
    note_given(engine, [list(group["params"]) for group in optimizer.param_groups])
    # ZeRO would fail on these, and on some ranks only.
    if engine.zero_optimization() and not all(map(has_partition, trained_outside(engine))):
        raise UnsupportedError(f"ZeRO does not support {OUTSIDE}. {REGISTER}")
    for group in optimizer.param_groups if engine.zero_optimization() else ():
        # ZeRO drops a frozen weight, but would first take its dtype for the model's.
        dtype = weights_dtype(engine)
        group["params"] = sorted(
            group["params"],
            key=lambda p: not p.is_floating_point() or (not p.requires_grad and p.itemsize > dtype.itemsize),
        )
    return stock(optimizer)


def note_given(engine: Any, groups: list[list[Tensor]]) -> None:
    vars(engine)[_GIVEN] = groups


def trained_outside(engine: Any) -> list[Tensor]:
    """The tensors of the optimizer that are not the module's."""
    is_wrapped = engine.optimizer is not engine.basic_optimizer
    own = [group["params"] for group in engine.basic_optimizer.param_groups] if not is_wrapped else []
    given = {param for params in own or vars(engine).get(_GIVEN, ()) for param in params}
    return [param for param in given.difference(engine.module.parameters()) if param.requires_grad]


def noted_groups(engine: Any) -> list[list[Tensor]] | None:
    """What `note_groups()` has found, or None if the layer was off when the engine was made."""
    noted: list[list[Tensor]] | None = vars(engine).get(_GIVEN)
    return noted


def second_optimizer(engine: Any) -> Any:
    """The optimizer that ZeRO has built in place of the program's, as for torch's Adagrad, or None."""
    inner = getattr(engine.optimizer, "optimizer", None) if engine.zero_optimization() else None
    return None if inner is engine.basic_optimizer else inner


def share_groups(given: Optimizer, stepping: Optimizer) -> None:
    """Make the groups of `given` those of `stepping`, which ZeRO has built in its place."""
    for ours, theirs in zip(given.param_groups, stepping.param_groups, strict=False):
        ours.update(theirs | settings_of(ours))
    stepping.param_groups[: len(given.param_groups)] = given.param_groups
    keep_groups(stepping)


def keep_groups(optimizer: Optimizer) -> None:
    """Have a load fill the groups, which another optimizer shares, where it would replace them."""
    before: list[list[dict[str, Any]]] = []

    def fill(loaded: Optimizer) -> None:
        for old, new in zip(groups := before.pop(), loaded.param_groups, strict=True):
            old.update(new)
        loaded.param_groups = groups

    if vars(optimizer).setdefault(_KEEPS_GROUPS, fill) is fill:
        optimizer.register_load_state_dict_pre_hook(lambda each, _: before.append(each.param_groups))
        optimizer.register_load_state_dict_post_hook(fill)


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}
