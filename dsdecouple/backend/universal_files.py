"""Reads what `ds_to_universal` has made of a tag's folder, where DeepSpeed's own load leaves it out."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsdecouple.backend import checkpoint_files as files
from dsdecouple.backend import parallelism
from dsdecouple.backend.frozen_groups import shown_groups
from dsdecouple.backend.param_groups import settings_of
from dsdecouple.backend.params import full_shape, write_full
from dsdecouple.backend.store import Store
from dsdecouple.requirements import is_before

_SHARED = f"{files.UNIVERSAL}/optimizer_state.pt"


class UniversalFiles:
    """The files of a universal checkpoint, for one engine to load."""

    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self.folder = store, folder
        self._model = files.model_state(folder)
        self._shared = files.read(folder / _SHARED)
        """What rank 0's wrapper had saved. From ZeRO-1 and 2, it lacks the inner optimizer's state."""
        self.record: dict[str, Any] | None = self._shared.get(files.RECORD)

    @classmethod
    def find(cls, store: Store, folder: Path) -> "UniversalFiles | None":
        engine = store.engine
        if not (engine.load_universal_checkpoint() and engine.zero_optimization()):
            return None
        return cls(store, folder) if (folder / _SHARED).exists() else None

    def flat_states(self) -> Iterator[tuple[list[str], dict[str, Any]]]:
        """For each saved master: the names of its parameters, and its state on rank 0 if that is kept."""
        states = self._shared.get("optimizer_state_dict", {}).get("state", {})
        for position, shapes in enumerate(self._model.get("param_shapes") or ()):
            yield list(shapes), states.get(position, {})

    def whole(self, name: str, key: str, shape: torch.Size) -> Tensor:
        """A parameter's weight, under the key "fp32", or one of its moments."""
        content: Any = files.read(self.folder / files.UNIVERSAL / name / f"{key}.pt")
        whole: Tensor = content if torch.is_tensor(content) else content["param"]
        return whole.reshape(shape)

    def out_of_reach(self) -> list[str]:
        """The saved parameters that the optimizer does not have, and that are split here or were there."""
        engine = self._store.engine
        was_sliced, parts = self._model["mp_world_size"] > 1, parallelism.parts_in(engine)
        saved = {*(self._model["module"] or ()), *(name for names, _ in self.flat_states() for name in names)}
        return [
            name
            for param, name in engine.param_names.items()
            if id(param) not in self._store.index_of
            and (was_sliced or param in parts)
            and (name in saved or engine.has_moe_layers)  # Experts have files of their own.
        ]

    @contextmanager
    def loading(self, *, loads_states: bool) -> Iterator[None]:
        """Wrap DeepSpeed's own load, to add what is untrained and mend what old releases get wrong."""
        is_old = is_before("0.20.4")
        with self._mending_old_release(loads_states=loads_states) if is_old else nullcontext():
            yield
        self._load_untrained()

    @contextmanager
    def _mending_old_release(self, *, loads_states: bool) -> Iterator[None]:
        store, optimizer = self._store, self._store.inner_optimizer
        states = {master.tensor: dict(optimizer.state.get(master.tensor, {})) for master in store.masters}
        shown = shown_groups(store.optimizer)
        groups = [settings_of(optimizer.param_groups[position]) for position in shown]
        mappings = filter(None, (getattr(param, "_hp_mapping", None) for param in store.params))
        fragments = [(mapping, mapping.hp_fragment) for mapping in mappings]
        yield
        for mapping, fragment in fragments:  # ZeRO-1 and 2 have pointed their accessors at a moment.
            mapping.hp_fragment = fragment
        if not loads_states:  # They have also loaded the state.
            for tensor, state in states.items():
                optimizer.state.pop(tensor, None)
                optimizer.state.update({tensor: state} if state else {})
        elif hasattr(store.optimizer, "universal_param_group_order"):  # It matches the groups by name.
            return
        else:  # ZeRO-3 has given every group the first one's settings.
            groups = [files.copied(settings_of(group)) for group in self._shared["param_groups"]]
            store.masters.relink_moments()
        for position, settings in zip(shown, groups, strict=False):
            optimizer.param_groups[position].update(settings)

    def _load_untrained(self) -> None:
        """Load buffers, and parameters that the optimizer does not have."""
        if not self._model["module"]:
            return
        trained_then = {name for names, _ in self.flat_states() for name in names}
        partitioned = (self._model.get("frozen_param_shapes") or {}) if files.is_of_zero3(self.folder) else {}
        for name, own in self._store.engine.module.state_dict(keep_vars=True).items():
            if not isinstance(own, Tensor) or id(own) in self._store.index_of:
                continue
            shape = full_shape(own)
            if name in trained_then:
                write_full(own, self.whole(name, "fp32", shape))
            elif partitioned.get(name) == shape:
                write_full(
                    own,
                    self._joined(name, torch.empty(shape, dtype=own.dtype, device=self._store.engine.device)),
                )
            elif getattr(self._model["module"].get(name), "shape", None) == shape:
                write_full(own, self._model["module"][name])

    def _joined(self, name: str, whole: Tensor) -> Tensor:
        """Fill `whole` from a frozen parameter's partitions. Rank 0 alone opens every rank's file."""
        if dist.get_rank() == 0:
            whole.copy_(
                files.Joined.of([own[name] for own in self._fragments]).view(whole.shape).contiguous()
            )
        dist.broadcast(whole, 0)
        return whole

    @cached_property
    def _fragments(self) -> list[dict[str, Tensor]]:
        ranks = range(self._model["dp_world_size"])
        return [files.model_state(self.folder, rank)["frozen_param_fragments"] for rank in ranks]
