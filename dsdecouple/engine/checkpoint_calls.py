"""The engine's `save_checkpoint()`, `load_checkpoint()` and `save_16bit_model()`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dsdecouple import rendezvous
from dsdecouple.backend import checkpoints as backend
from dsdecouple.backend.params import as_in_stock, native_grads
from dsdecouple.checkpoints import checks, ranks, staging, tags, writes
from dsdecouple.engine import changes, resharding, saved_layouts, universal, weight_calls
from dsdecouple.errors import DecoupleError
from dsdecouple.overrides import Stock
from dsdecouple.state import registry

# Users keep this entry: docs/formats.md has the layout, and every later release reads version 1.
_OUTSIDE, _VERSION = "dsdecouple_outside_tensors", 1


def save_checkpoint(
    stock: Stock,
    engine: Any,
    save_dir: Any,
    tag: object = None,
    client_state: Any = None,
    save_latest: bool = True,
    exclude_frozen_parameters: bool = False,
    **options: Any,
) -> Any:
    controller, state = registry.find(engine), dict(client_state or {})

    def save(save_dir: Any, tag: object, save_latest: bool) -> Any:
        arguments = save_dir, tag, state, save_latest, exclude_frozen_parameters
        return weight_calls.release(stock, engine, *arguments, **options)

    if controller is None or not save_dir:  # Stock refuses that.
        return save(save_dir, tag, save_latest)
    controller.require_complete_update("This save")
    rendezvous.serve_others("a save")  # The main process often exports the weights first.
    changes.follow(controller, "save_checkpoint()", of_module=True)
    controller.require_same_edits()
    if controller.outside is not None:
        state[_OUTSIDE] = {"version": _VERSION, "optimizer": controller.outside.state_dict()}

    def write(save_dir: Any, tag: str, save_latest: bool) -> Any:
        with ExitStack() as stack:
            if not controller.is_refused:
                stack.enter_context(backend.saving_every_slice(engine))
            if controller.is_supported:
                trained = controller.named_trained().values()
                saving = backend.saving_untrained(engine, trained, exclude_frozen_parameters)
                state.update(stack.enter_context(saving) | saved_layouts.entries(controller))
            if not staging.is_staged(Path(save_dir)):
                return save(save_dir, tag, save_latest)
            stack.enter_context(writes.failing_together(Path(save_dir), backend.writers(engine)))
            result = save(save_dir, tag, save_latest)
            backend.wait_for_background_writer(engine)
            return result

    return tags.replace(engine, write, save_dir, tag, save_latest)


def save_16bit_model(
    stock: Stock,
    engine: Any,
    save_dir: Any,
    save_filename: str = "pytorch_model.bin",
    exclude_frozen_parameters: bool = False,
    **kwargs: Any,
) -> Any:
    """Save the 16-bit weights, through a staged file after a phase call.

    Below ZeRO-3, rank 0 may call this alone.
    """

    def write(file: Path) -> Any:
        return weight_calls.save(
            stock, engine, str(file.parent), file.name, exclude_frozen_parameters, **kwargs
        )

    controller = registry.find(engine)
    if controller is not None and controller.is_driven and controller.partitioning is None:
        checks.require_whole_weights(
            engine, "save_16bit_model()", lambda param: param.requires_grad or not exclude_frozen_parameters
        )
    if controller is None or not controller.is_driven or not ranks.is_rank_0():
        return weight_calls.save(stock, engine, save_dir, save_filename, exclude_frozen_parameters, **kwargs)
    return staging.replace_file(Path(save_dir, save_filename), write)


def load_checkpoint(stock: Stock, engine: Any, *args: Any, **kwargs: Any) -> Any:
    if (controller := registry.find(engine)) is None:
        return stock(*args, **kwargs)
    load = tags.Load(*args, **kwargs)
    folder = tags.folder_to_load(engine, load.load_dir, load.tag)
    if controller.is_supported and load.loads_states:
        saved_layouts.match(controller, folder)
    else:
        changes.follow(controller, "load_checkpoint()", of_module=True)
    with ExitStack() as stack:
        stack.enter_context(as_in_stock(engine.param_names))
        stack.enter_context(native_grads)
        stack.enter_context(backend.ignoring_frozen_list(engine))
        if controller.is_supported:
            stack.enter_context(backend.needing_only_own_partition(engine))
            stack.enter_context(saved_layouts.filling_scheduler(controller))
            stack.enter_context(universal.if_needed(controller, folder, loads_states=load.loads_states))
            stack.enter_context(resharding.if_needed(controller, folder, loads_states=load.loads_states))
        path, client_state = stock(*args, **kwargs)
        if path is None:
            return path, client_state
        if controller.is_supported:
            backend.restore_untrained(engine, controller.trained, client_state or {})
    controller.weight_edits.after_load(engine.module.parameters())
    saved = (client_state or {}).pop(_OUTSIDE, None)
    if load.loads_states:
        controller.optimizer_loaded()
        if controller.outside is not None:
            controller.outside.load_state_dict(_state_outside(saved, path))
    return path, client_state


def _state_outside(saved: Any, path: str) -> Any:
    if saved is None:
        raise DecoupleError(
            f"{path} has no state for this optimizer's tensors outside the model, and all else has been "
            "loaded. Resume with the optimizer that was saved, or pass load_optimizer_states=False."
        )
    if saved["version"] > _VERSION:
        raise DecoupleError(f"{path} is from a later release of dsdecouple. Upgrade dsdecouple.")
    return saved["optimizer"]
