"""A ZeRO checkpoint in another layout, as of other ranks. Its files are mapped, and read tensor by tensor."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from dsdecouple.backend import checkpoint_files as files
from dsdecouple.backend import parallelism
from dsdecouple.backend.frozen_groups import shown_groups
from dsdecouple.backend.param_groups import settings_of
from dsdecouple.backend.params import has_partition, write_full
from dsdecouple.backend.store import Store
from dsdecouple.errors import DecoupleError, UnsupportedError, listing
from dsdecouple.overrides import overridden
from dsdecouple.requirements import is_before, uses

uses("engine", "_get_all_ckpt_names _get_zero_param_shapes _load_zero_checkpoint load_module_state_dict")


class OtherRanks:
    """The files of a checkpoint that another number of ranks has saved, for one engine to load."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self.folder = store, folder
        self._model = files.model_state(folder)
        self.moments = functools.cache(functools.partial(files.zero_masters, folder))
        """Given a moment's key, returns its lazy whole tensors by name."""

    @classmethod
    def find(cls, store: Store, folder: Path, *, loads_states: bool) -> "OtherRanks | None":
        engine = store.engine
        if (
            not engine.zero_optimization()
            or engine.load_universal_checkpoint()
            or engine.use_node_local_storage()
        ):
            return None
        is_same_stage = files.is_of_zero3(folder) == engine.zero_optimization_partition_weights()
        if not (files.has_partitions(folder) and is_same_stage):
            return None
        found = cls(store, folder)
        if (slices := found._model["mp_world_size"]) != engine.mp_world_size:
            if not (loads_states or store.mode.is_driven):
                return None  # Stock may join Megatron's slices.
            raise UnsupportedError(
                f"{folder} has its weights in {slices} tensor-parallel slices, and this engine in "
                f"{engine.mp_world_size}. Use the same autotp_size, or convert it to a universal checkpoint."
            )
        trained = [name for shapes in found._model[files.TRAINED] for name in shapes]
        own = [name for shapes in engine._get_zero_param_shapes() for name in shapes]
        # Also in another order, since DeepSpeed would give each parameter another's weights.
        trains_others = trained != own and set(trained) <= set(engine.param_names.values())
        is_missed = not loads_states and _misses_weights(engine)
        if found._model["dp_world_size"] == engine.seq_dp_world_size and not (trains_others or is_missed):
            return None
        is_elastic = isinstance(files.inner_state(files.optimizer_state(folder, 0)), list)
        return None if is_elastic else found  # That layout is DeepSpeed's to cut anew.

    @functools.cached_property
    def by_rank(self) -> list[dict[str, Any]]:
        """The state that each saved rank's optimizer wrapper has written."""
        files.check_partitions(self.folder)
        return [files.optimizer_state(self.folder, rank) for rank in range(self._model["dp_world_size"])]

    @property
    def has_whole_states(self) -> bool:
        return files.has_whole_states(self.folder)

    def flat_states(self) -> Iterator[tuple[list[str], dict[str, Any], torch.Size]]:
        """For each master: the names of its parameters, and its state and its shape on rank 0."""
        states = files.inner_state(self.by_rank[0])["state"]
        for position, shapes in enumerate(self._model[files.TRAINED]):
            flat = states.get(position, {})
            sizes = [value.shape for value in flat.values() if torch.is_tensor(value) and value.dim()]
            yield list(shapes), flat, max(sizes, default=torch.Size([0]))

    def load_settings(self) -> None:
        saved = files.inner_state(self.by_rank[0])["param_groups"]
        for position, own in zip(shown_groups(self._store.optimizer), saved, strict=True):
            self._store.inner_optimizer.param_groups[position].update(files.copied(settings_of(own)))

    @contextmanager
    def loading(self, load_states: Callable[[], None] | None) -> Iterator[None]:
        """Have `load_checkpoint()` take rank 0's model file, and each rank its new share of the rest."""
        engine, load_module = self._store.engine, self._store.engine.load_module_state_dict
        if parallelism.has_split_params(engine):
            ranks = self._model["dp_world_size"] * self._model["mp_world_size"]
            raise UnsupportedError(
                "A model with experts or split weights resumes only on as many ranks as have saved it, which "
                f"were {ranks}, and with its optimizer's states if it trains others. For another number, "
                "convert the checkpoint to a universal one."
            )
        weights = files.zero_masters(self.folder)
        weights |= {
            engine.param_names[param]: param.detach()
            for param in self._store.params
            if engine.param_names[param] not in weights and not has_partition(param)
        }
        if missing := [
            name for name in map(engine.param_names.get, self._store.params) if name not in weights
        ]:
            raise DecoupleError(f"{self.folder} does not have {listing(missing)}. Nothing has been loaded.")

        def load_without_fragments(checkpoint: dict[str, Any], **options: Any) -> None:
            checkpoint["frozen_param_fragments"] = None
            load_module(checkpoint=checkpoint, **options)

        def load_partitions(*_folder: object, load_optimizer_states: bool = True) -> bool:
            self._load_weights(weights)
            if load_optimizer_states and load_states is not None:
                first, wrapper = self.by_rank[0], self._store.optimizer
                for key in {"loss_scaler", "dynamic_loss_scale", "overflow"}.intersection(first):
                    setattr(wrapper, key, first[key])
                load_states()
            return True

        with overridden(
            engine,
            _get_all_ckpt_names=lambda *_: [str(files.model_file(self.folder))],
            load_module_state_dict=load_without_fragments,
            _load_zero_checkpoint=load_partitions,
        ):
            yield
        if load_states is None and _misses_weights(engine):
            self._load_weights(weights)

    @torch.no_grad()
    def _load_weights(self, weights: dict[str, Any]) -> None:
        store = self._store
        names = store.engine.param_names
        for param, name in names.items():
            if has_partition(param) and id(param) not in store.index_of and name in weights:
                write_full(param, files.materialized(weights[name]))
        store.masters.rebuild(lambda name: files.materialized(weights[name]))


def _misses_weights(engine: Any) -> bool:
    """Whether a load of the weights alone may read none of ZeRO-3's, or those of the latest tag."""
    is_of_old_zero3 = is_before("0.20.4") and engine.zero_optimization_partition_weights()
    return is_of_old_zero3 and not parallelism.has_split_params(engine)
