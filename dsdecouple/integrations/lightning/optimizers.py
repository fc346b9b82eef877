"""Makes the optimizers that Lightning and Fabric hand to the loop look like the user's own."""

from typing import Any

from torch.optim import Optimizer

from dsdecouple.integrations.core.user_optimizer import check_can_load
from dsdecouple.integrations.lightning.assembly import assembly_with, engine_behind


def wrap_optimizer(stock: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    """Construct Lightning's or Fabric's optimizer wrapper, and route its methods through the engine.

    Both make a class for each object.
    """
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

    def add_param_group(_self: object, param_group: dict[str, Any]) -> None:
        inner.add_param_group(param_group)

    bases: tuple[type, ...] = (type(wrapper),)
    members: dict[str, Any] = {each.__name__: each for each in (zero_grad, load_state_dict, add_param_group)}
    if not isinstance(wrapper, Optimizer) and isinstance(inner, Optimizer):
        bases += (Optimizer,)  # torch's schedulers insist on it.
        members["defaults"] = inner.defaults
    given = assembly_with(engine).optimizers.get(engine)
    if given is not None and engine.optimizer is not given.source:
        members["param_groups"] = given.param_groups
    wrapper.__class__ = type(type(wrapper).__name__, bases, members)
