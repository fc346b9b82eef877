"""Adjusts the steps of DeepSpeed's saves and loads. Importing this does not import DeepSpeed."""

import inspect
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from dsdecouple.backend import parallelism
from dsdecouple.backend.checkpoint_files import TRAINED
from dsdecouple.backend.lifetime import has_wrapper
from dsdecouple.backend.params import has_partition, requires_grad_flipped
from dsdecouple.overrides import overridden
from dsdecouple.requirements import uses

uses(
    "engine",
    """
    _commit_decoupled_checkpoint _copy_recovery_script _write_latest_tag>=0.20.2
    _get_all_zero_checkpoint_names _get_mp_rank_zero_checkpoint_names _zero3_consolidated_16bit_state_dict
    """,
)

_FRAGMENTS = "frozen_param_fragments"
_FOR_CONVERTERS = "dsdecouple_lists_frozen"  # Users keep this entry: docs/formats.md describes it.


@contextmanager
def saving_untrained(
    engine: Any, trained: Iterable[Tensor], excludes_frozen: bool
) -> Iterator[dict[str, Any]]:
    """Have a save list as frozen what the optimizer does not train. Gives entries for its client state.

    DeepSpeed goes by `requires_grad`, and on ZeRO-1 lists none. What is in neither list is lost on ZeRO-3,
    and left out by the converter on any stage.
    """
    own, stage = set(trained), engine.zero_optimization_stage()
    flipped, entries = [], {}
    if excludes_frozen:  # The loop may have frozen a trained one for a while.
        flipped = [param for param in own if not param.requires_grad]
    elif stage == 3 or (stage == 2 and not engine.has_moe_layers):  # All would load rank 0's experts.
        flipped = [param for param in engine.param_names if param.requires_grad and param not in own]
    elif stage == 1 and not engine.has_moe_layers:
        entries = _frozen_list(engine, own)
    with requires_grad_flipped(flipped):
        yield entries


def _frozen_list(engine: Any, trained: Container[Tensor]) -> dict[str, Any]:
    """Client state that lists the untrained parameters as frozen, as ZeRO-2 does.

    Its tensors are aliases of the state dict's, which take no room in the file.
    """
    untrained = {name: param for name, param in engine.module.named_parameters() if param not in trained}
    saved = engine.module_state_dict(keep_vars=True).values() if untrained else ()
    if set(map(id, saved)).isdisjoint(map(id, untrained.values())):
        return {}  # A model may keep them out of its state dict, to make its checkpoints small.
    return {
        "frozen_param_shapes": {name: param.shape for name, param in untrained.items()},
        _FRAGMENTS: {name: param.detach() for name, param in untrained.items()},
        _FOR_CONVERTERS: True,
    }


def ignoring_frozen_list(engine: Any) -> AbstractContextManager[None]:
    """Have a load ignore the list of frozen parameters that the layer saves on ZeRO-1, and what one lacks.

    DeepSpeed demands of any such list that it has each parameter that is frozen now.
    """
    stock = engine.load_module_state_dict

    def load(checkpoint: dict[str, Any], **options: Any) -> None:
        if checkpoint.pop(_FOR_CONVERTERS, False):
            checkpoint.update({"frozen_param_shapes": None, _FRAGMENTS: None})
        listed = checkpoint.get(_FRAGMENTS)
        trained_then = {name for shapes in checkpoint.get(TRAINED) or () for name in shapes}
        names = set() if listed is None else trained_then.difference(listed)
        frozen_since = [p for p, name in engine.param_names.items() if name in names and not p.requires_grad]
        with requires_grad_flipped(frozen_since):
            stock(checkpoint=checkpoint, **options)

    return overridden(engine, load_module_state_dict=load)


def needing_only_own_partition(engine: Any) -> AbstractContextManager[None]:
    """Let a load go on without the other machines' files, which DeepSpeed looks for but does not read."""
    stock = engine._get_all_zero_checkpoint_names

    def names(load_dir: Any, tag: Any, bf16_mode: bool) -> Any:
        group, ranks = engine.optimizer.dp_process_group, engine.loaded_checkpoint_dp_world_size
        found = engine._get_mp_rank_zero_checkpoint_names(
            load_dir, tag, engine.checkpoint_mp_rank, ranks, bf16_mode
        )
        is_enough = ranks == dist.get_world_size(group) and Path(found[dist.get_rank(group)]).exists()
        return found if is_enough else stock(load_dir, tag, bf16_mode)

    is_needed = engine.use_node_local_storage()
    return overridden(engine, _get_all_zero_checkpoint_names=names) if is_needed else nullcontext()


def saving_every_slice(engine: Any) -> AbstractContextManager[None]:
    """Have node-local storage keep all of AutoTP's model files. DeepSpeed writes a machine's first."""
    is_missed = (
        engine.use_node_local_storage()
        and parallelism.is_tensor_parallel(engine)
        and engine.local_rank < engine.mp_world_size
    )
    return overridden(engine, save_non_zero_checkpoint=True) if is_missed else nullcontext()


def needs_one_disk(engine: Any) -> bool:
    """Whether a load reads files that another machine has written, even with node-local storage.

    If a tensor-parallel group spans machines, only some of its ranks can tell.
    """
    if parallelism.is_tensor_parallel(engine):
        return bool(engine.local_rank < engine.get_tensor_parallel_rank())
    return bool(engine.has_moe_layers and not engine.zero_optimization_partition_weights())


def restore_untrained(engine: Any, trained: Container[int], loaded: Mapping[str, Any]) -> None:
    """Load ZeRO-3's untrained parameters, of which DeepSpeed restores only those that are frozen now."""
    fragments = {} if engine.load_universal_checkpoint() else loaded.get(_FRAGMENTS) or {}
    untrained = {
        name: param
        for param, name in engine.param_names.items()
        if name in fragments and has_partition(param) and param.requires_grad and id(param) not in trained
    }
    if untrained:
        engine.empty_partition_cache()
    for name, param in untrained.items():
        param.ds_tensor.data.copy_(fragments[name])


@contextmanager
def serial_load_handoff(options: dict[str, Any]) -> Iterator[Callable[[], None]]:
    """Give what lets the next rank begin, inside a wrapper's `load_state_dict()` with these options.

    With `pipeline_loading_checkpoint`, that rank waits for word from this one, and so can join no collective.
    DeepSpeed sends none after an exception, or a universal checkpoint.
    """
    import deepspeed.comm

    with ExitStack() as stack:
        token = options.pop("load_serial", None)
        if token is not None and deepspeed.comm.get_local_rank() < dist.get_world_size() - 1:
            stack.callback(deepspeed.comm.send, token, dist.get_rank() + 1)
        yield stack.close


def own_state_dict(wrapper: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """This rank's state dict and whether moments load, from a wrapper's `load_state_dict()` arguments."""
    given = inspect.signature(type(wrapper).load_state_dict).bind(wrapper, *args, **kwargs).arguments
    loads_states, by_rank = given.get("load_optimizer_states", True), given.get("state_dict_list")
    if by_rank is None:
        return given.get("state_dict"), loads_states
    rank = dist.get_rank(wrapper.dp_process_group)
    is_there = rank in by_rank if isinstance(by_rank, Mapping) else rank < len(by_rank)
    return by_rank[rank] if is_there else None, loads_states


def consolidating_by(engine: Any, gather: Callable[..., object]) -> AbstractContextManager[None]:
    """Have `gather(exclude_frozen_parameters=)` stand in for ZeRO-3's own gather of the state dict."""
    return overridden(engine, _zero3_consolidated_16bit_state_dict=gather)


def refresh_masters(engines: Iterable[Any]) -> None:
    """Copy the models' weights to their master weights, after a load that went past the engines.

    Their next update would otherwise bring the old ones back.
    """
    for engine in filter(has_wrapper, engines):
        engine.optimizer.refresh_fp32_params()


def master_groups(engine: Any) -> list[list[Tensor]]:
    """On ZeRO-0 in 16 bits, the order of the master weights, which DeepSpeed does not save."""
    return (
        list(engine.optimizer.fp16_groups) if has_wrapper(engine) and not engine.zero_optimization() else []
    )


def writers(engine: Any) -> list[tuple[object, str]]:
    """The methods by which `save_checkpoint()` writes between its barriers."""
    writer = engine.checkpoint_engine
    latest = [(engine, "_write_latest_tag")] if hasattr(engine, "_write_latest_tag") else []
    return [(writer, "makedirs"), (writer, "save"), (engine, "_copy_recovery_script"), *latest]


@contextmanager
def deferring_recovery_script(engine: Any) -> Iterator[Callable[[Path], None]]:
    """Put off a save's copy of `zero_to_fp32.py`.

    Gives what copies it to a folder, if that save would have.
    """
    copy, calls = engine._copy_recovery_script, list[object]()
    with overridden(engine, _copy_recovery_script=calls.append):
        yield lambda folder: copy(folder) if calls else None


def writes_in_background(engine: Any) -> bool:
    """Whether the engine has DeepSpeed's decoupled writer, which goes on until the next update."""
    return engine.checkpoint_engine is not None and bool(engine.checkpoint_engine.is_decoupled())


def wait_for_background_writer(engine: Any) -> None:
    if writes_in_background(engine):
        engine._commit_decoupled_checkpoint()
