"""The hooks of `save_state()` and `load_state()`. As on DDP they come first, and get bare modules.

Under DeepSpeed, stock calls them last, with engines and no weights to save, and with no models to load.
"""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from dsdecouple.backend.lifetime import module_of
from dsdecouple.checkpoints import ranks, staging
from dsdecouple.errors import RankMismatchError
from dsdecouple.integrations.core import state_dicts
from dsdecouple.overrides import Stock, overridden


@contextmanager
def saving(accelerator: Any, folder: Path, staged: Path) -> Iterator[None]:
    """Call the save hooks, and keep stock from calling them again."""
    hooks = list(accelerator._save_model_state_pre_hook.values())
    if any(gather_object([bool(hooks)])):
        link = partial(staging.link_neighbours, folder, staged)
        ranks.on_some(accelerator.is_local_main_process, "Staging the checkpoint", link)
        modules = list(map(module_of, accelerator._models))
        weights = [module.state_dict() for module in modules]
        step = "A hook of save_state()"
        ranks.on_some(True, step, lambda: [hook(modules, weights, str(staged)) for hook in hooks])
    with overridden(accelerator, _save_model_state_pre_hook=OrderedDict()):
        yield


@contextmanager
def loading(accelerator: Any, folder: str) -> Iterator[None]:
    """Call the load hooks, and keep stock from calling them again.

    A model that a hook takes off the list keeps the weights that the hook has left it.
    """
    hooks = list(accelerator._load_model_state_pre_hook.values())
    kept: dict[Any, dict[str, Any]] = {}
    if any(gather_object([bool(hooks)])):
        modules = list(map(module_of, accelerator._models))
        for hook in hooks:
            hook(modules, folder)
        taken = [module_of(model) not in modules for model in accelerator._models]
        if any(theirs != taken for theirs in gather_object([taken])):
            raise RankMismatchError(
                "The hooks of load_state() have taken different models off the list on different "
                "ranks, and each rank holds a part of their weights. Run the same hooks on all."
            )
        for model in compress(accelerator._models, taken):
            kept[model] = state_dicts.on_host(module_of(model))

    def load(model: Any, stock: Stock, *args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)  # DeepSpeed loads no optimizer without the weights.
        if model in kept:
            module_of(model).load_state_dict(kept.pop(model))

    with ExitStack() as stack:
        for model in accelerator._models:
            stack.enter_context(
                overridden(model, load_checkpoint=partial(load, model, model.load_checkpoint))
            )
        stack.enter_context(overridden(accelerator, _load_model_state_pre_hook=OrderedDict()))
        yield
