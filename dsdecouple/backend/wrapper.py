"""DeepSpeed's wrapper around an engine's optimizer, and the parameters that it trains."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from deepspeed import DeepSpeedEngine
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dsdecouple.backend.loss_scale import loss_scale_of
from dsdecouple.backend.mode import EngineMode
from dsdecouple.backend.params import name_in, set_requires_grad
from dsdecouple.errors import PhaseOrderError
from dsdecouple.requirements import require


class Wrapper:
    """What the three parts of a `Store` share. On ZeRO-0 in fp32, the "wrapper" is the torch optimizer."""

    params: list[Tensor]
    """The trained parameters. Everything else names a parameter by its index here."""
    index_of: dict[int, int]
    """The index of each trained parameter, by its `id`."""

    def __init__(self, engine: DeepSpeedEngine, mode: EngineMode) -> None:
        self.engine, self.optimizer, self.mode = engine, engine.optimizer, mode
        self.loss_scale = loss_scale_of(engine)
        self.foreign_params: list[Tensor] = []
        """The parameters of the module that another engine trains."""
        self.cleanup = ExitStack()
        """Takes the layer's hooks off the parameters and the optimizer."""

    @property
    def inner_optimizer(self) -> Any:
        """The optimizer that steps the master weights."""
        return self.optimizer if self.optimizer is self.engine.basic_optimizer else self.optimizer.optimizer

    @property
    def inner_optimizers(self) -> list[Any]:
        """The inner optimizer, and the second one that a partial offload has for the device's share."""
        backup = vars(self.optimizer).get("backup_optimizer")
        return [self.inner_optimizer] if backup is None else [self.inner_optimizer, backup]

    def require_uses(self, part: type) -> None:
        """Check that the wrapper has what this class and its bases declare in `uses`."""
        require(self.optimizer, " ".join(vars(base).get("uses", "") for base in part.__mro__))

    def number(self, groups: Sequence[Sequence[Tensor]]) -> list[list[int]]:
        """Make these the trained parameters, and return the indices in each group."""
        self.params = [param for group in groups for param in group]
        self.index_of = {id(param): index for index, param in enumerate(self.params)}
        return [[self.index_of[id(param)] for param in group] for group in groups]

    def set_foreign_params(self, params: list[Tensor]) -> None:
        self.foreign_params = params

    def name_of(self, index: int) -> str:
        return name_in(self.engine, self.params[index])

    def names_of(self, indices: Collection[int]) -> list[str]:
        """The names of these parameters, in the model's order."""
        places = {id(param): at for at, param in enumerate(self.engine.param_names)} if indices else {}
        return [*map(self.name_of, sorted(indices, key=lambda at: places.get(id(self.params[at]), -1)))]

    def trainable(self) -> list[int]:
        """The indices of the parameters that are not frozen now."""
        return [index for index, param in enumerate(self.params) if param.requires_grad]

    def hook_parameters(self, hook: Callable[[int, Tensor | None], Tensor | None], start: int = 0) -> None:
        """Call `hook(index, grad)` before a gradient is accumulated, however the backward was started."""
        self._hook = hook
        for index, param in enumerate(self.params[start:], start):
            if param.is_floating_point() or param.is_complex():
                trainable = param.requires_grad  # torch registers no hook on a frozen tensor, but keeps one.
                set_requires_grad(param, True)
                handle = param.register_hook(unserializable_hook(partial(hook, index)))
                self.cleanup.callback(handle.remove)
                param.requires_grad_(trainable)

    def offloaded(self) -> set[str]:
        """The kinds of state that `offload_states()` has moved away, as `OffloadStateTypeEnum` names them."""
        return {kind.name for kind in getattr(self.optimizer, "offloaded_states", ())}

    def require_reloaded(self, *kinds: str) -> None:
        """Raise if any of these kinds of state is `offloaded()`."""
        if away := sorted(self.offloaded().intersection(kinds)):
            raise PhaseOrderError(
                f"This call needs {', '.join(away)}, which offload_states() has moved away. "
                "Call engine.reload_states() first."
            )
