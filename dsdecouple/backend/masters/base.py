"""The master weights: the tensors that the inner optimizer updates, and how they reach the model."""

# ruff: noqa: B027 (A subclass overrides only those of the empty methods that its wrapper needs.)

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dsdecouple.backend.params import native_grads
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.buckets import in_buckets
from dsdecouple.shards import Master, Run, Shard, Slot, Step


class MasterWeights(ABC):
    """This rank's `Master` tensors, in the wrapper's order. An update steps them a batch at a time."""

    uses = ""
    """What this class relies on in the wrapper, besides what its bases do. See `requirements`."""
    are_the_params = False
    """The optimizer updates the parameters themselves, not a copy or a flattening of them."""
    are_whole = False
    """Each parameter has a master of its own shape."""
    are_stepped_apart = False
    """Stock calls the optimizer once for each master."""
    empties_groups = False
    """Between its calls of the optimizer, the wrapper leaves nothing in the groups."""

    def __init__(self, wrapper: Wrapper) -> None:
        wrapper.require_uses(type(self))
        self._wrapper, self._optimizer = wrapper, wrapper.optimizer
        self.lay_out()

    def __iter__(self) -> Iterator[Master]:
        return iter(self._masters)

    def __len__(self) -> int:
        return len(self._masters)

    def __getitem__(self, position: int) -> Master:
        return self._masters[position]

    # Layout.

    def lay_out(self) -> None:
        """Number the parameters and find their place in the masters, as the wrapper has them now."""
        self._masters = self._find(self._wrapper.number(self.grouped_params()))
        self.position_of = {master: position for position, master in enumerate(self._masters)}
        self.tensor_ids = frozenset(id(master.tensor) for master in self._masters)
        self.master_of = {index: master for master in self._masters for index in master.indices}
        """The master that stands for each parameter, be its part on this rank empty or not."""
        self.slot_of = {slot.index: slot for master in self._masters for slot in master.slots}
        """The place in its master of each parameter that this rank holds a part of."""
        self.by_group: list[list[Master]] = [[] for _ in self._wrapper.inner_optimizer.param_groups]
        """The masters in each of the optimizer's groups."""
        for master in self._masters:
            self.by_group[master.group].append(master)

    @torch.no_grad()
    def rebuild(self, weight_of: Callable[[str], Tensor]) -> None:
        """Fill the masters and the model from whole weights. All ranks call this.

        `weight_of` gives a parameter's weight by its name. It is asked for one at a time, and only for those
        of which this rank holds a part.
        """
        for master in self._masters:
            for slot, view in zip(master.slots, master.parts(), strict=True):
                whole = weight_of(self._wrapper.name_of(slot.index))
                view.copy_(whole.reshape(-1).narrow(0, slot.start, slot.numel).view(view.shape))
        self.write_weights()

    @abstractmethod
    def grouped_params(self) -> Sequence[Sequence[Tensor]]:
        """The trained parameters, in the groups or sub-groups that the wrapper has."""

    @abstractmethod
    def _find(self, groups: list[list[int]]) -> list[Master]:
        """The masters, given the indices of the `grouped_params()`."""

    @property
    def has_several_groups(self) -> bool:
        return len(self.by_group) > 1

    def optimizer_of(self, master: Master) -> Any:
        """The one of the wrapper's `inner_optimizers` that steps this master."""
        return self._wrapper.inner_optimizer

    # The update.

    def batches(self, limit: int) -> Iterator[list[Master]]:
        """Begin an update, and give the masters in batches of at most `limit` elements, or one master."""
        return in_buckets(self._masters, lambda master: master.tensor.numel(), limit)

    def fused_step(self, master: Master, shards: Sequence[Shard]) -> Step | None:
        """What steps this master with a kernel that scales the gradient as it reads it, if there is one."""
        return None

    @abstractmethod
    def write_back(self, batch: Sequence[Master]) -> None:
        """Copy these masters to this rank's share of the model's weights."""

    def all_gather(self) -> None:
        """Give every rank the others' shares of the weights that it keeps whole. All ranks call this."""

    @native_grads
    def write_weights(self) -> None:
        """Give the model the values of the masters, outside an update. All ranks call this."""
        for batch in self.batches(0):
            self.write_back(batch)
        self.all_gather()

    # Edits of the model's weights.

    def copied_weights(self) -> dict[int, Run]:
        """This rank's run of each of the model's weights that an update overwrites from a master."""
        params = self._wrapper.params
        return {
            slot.index: Run(param, slot.start, slot.numel)
            for master in self._masters
            for slot in master.slots
            if slot.numel and (param := params[slot.index]).numel()  # Empty after offload_states().
        }

    def parts_of(self, indices: Container[int]) -> Iterator[tuple[Slot, Tensor]]:
        """This rank's part of the master weights of these parameters."""
        for master in self._masters:
            yield from (
                each for each in zip(master.slots, master.parts(), strict=True) if each[0].index in indices
            )

    def forget_weight_buffers(self) -> None:
        """Let go of the memory of the model's weights, which DeepSpeed is about to release or move."""

    def reattach_weights(self) -> None:
        """After an update, point any parameter that was given new `.data` at the updated weights."""

    # The optimizer's state.

    def adapt_counts(self, master: Master, counts: dict[str, Any]) -> dict[str, Any]:
        """These counts with `step` as the master's optimizer keeps it: a tensor in torch, else a number."""
        library = type(self.optimizer_of(master)).__module__.partition(".")[0]
        if "step" not in counts or library not in ("torch", "deepspeed"):
            return counts
        step = float(counts["step"])
        return {**counts, "step": torch.tensor(step, device="cpu") if library == "torch" else int(step)}

    def relink_moments(self) -> None:
        """Have DeepSpeed's accessors find moments that were made or replaced past the wrapper."""

    # What stock does to them.

    def watch(self) -> None:
        """Put hooks on the wrapper, until its `cleanup` is closed."""

    def in_stock_update(self) -> AbstractContextManager[None]:
        """Follow the wrapper's own step, which a stock loop runs within."""
        return nullcontext()

    def stock_moved(self) -> None:
        """Note that stock has stepped or has loaded a checkpoint while the layer was off."""

    def undo_dummy_step(self) -> None:
        """Undo what DeepSpeed's set-up has done to the optimizer, unless training has begun."""
