"""An optimizer's step hooks, which fire once for an update however many calls of `step()` it takes."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Literal

from torch.optim import optimizer as torch_optimizer

from dsdecouple.errors import UnsupportedError
from dsdecouple.optimizers.groups import nested
from dsdecouple.overrides import overridden, overridden_if_present

When = Literal["pre", "post"]
_OURS = ("torch.optim.", "dsdecouple.")


def registered(optimizer: Any, when: When) -> list[tuple[Any, Callable[..., Any]]]:
    """The step hooks in torch's order, each with the optimizer that it is called for."""
    everywhere = list(getattr(torch_optimizer, f"_global_optimizer_{when}_hooks").values())
    found = []
    for each in nested(optimizer)[:: 1 if when == "pre" else -1]:
        if (own := getattr(each, f"_optimizer_step_{when}_hooks", None)) is not None:
            hooks = [*everywhere, *own.values()] if when == "pre" else [*own.values(), *everywhere]
            found += [(each, hook) for hook in hooks]
    return found


def fire(optimizer: Any, when: When) -> None:
    for each, hook in registered(optimizer, when):
        result = hook(each, (each,), {})
        if when == "pre" and result is not None and (len(result[0]) > 1 or result[1]):
            raise UnsupportedError(
                "A step hook has changed the arguments of step(), which works only where one call sees all "
                'parameters. Call dsdecouple.set_optimizer_kind(optimizer, "global").'
            )


def silenced(*optimizers: Any) -> ExitStack:
    stack, none = ExitStack(), OrderedDict[int, object]()
    has_global = torch_optimizer._global_optimizer_pre_hooks or torch_optimizer._global_optimizer_post_hooks
    if not (has_global or any(map(has_any, optimizers))):
        return stack
    stack.enter_context(
        overridden(torch_optimizer, _global_optimizer_pre_hooks=none, _global_optimizer_post_hooks=none)
    )
    for each in (each for optimizer in optimizers for each in nested(optimizer)):
        stack.enter_context(
            overridden_if_present(each, _optimizer_step_pre_hooks=none, _optimizer_step_post_hooks=none)
        )
    return stack


def share(given: Any, stepping: Any) -> None:
    """Have the hooks of one optimizer fire for another, which steps in its place."""
    names = [f"_optimizer_step_{when}_hooks" for when in ("pre", "post")]
    vars(stepping).update({name: vars(given)[name] for name in names if name in vars(given)})


def has_foreign_wrapper(optimizer: Any) -> bool:
    """Whether this object's `step` has been replaced, other than by a torch scheduler or the layer."""
    step = vars(optimizer).get("step")
    while step is not None and getattr(step, "__func__", step) is not type(optimizer).step:
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith(_OURS):
            return True
        step = getattr(step, "__wrapped__", None)
    return False


def has_any(optimizer: Any) -> bool:
    return bool(registered(optimizer, "pre") or registered(optimizer, "post"))
