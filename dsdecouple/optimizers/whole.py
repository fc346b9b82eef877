"""Optimizers that are shown the model's own parameters, whole and in fp32, and key their state by them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.utils._pytree import tree_map_only

from dsdecouple.backend.params import full_shape
from dsdecouple.errors import UnsupportedError
from dsdecouple.optimizers import positions
from dsdecouple.optimizers.counts import scalars_of, set_scalars
from dsdecouple.optimizers.states import placed
from dsdecouple.optimizers.view import Record, View
from dsdecouple.optimizers.watching import Call, Watching
from dsdecouple.overrides import Stock, overridden
from dsdecouple.subclasses import flatten_subclasses, unflatten_subclasses

Holders = list[tuple[ProcessGroup, int, list[Tensor]]]
"""Buckets of parameters, each with the rank in a group that alone holds their state."""


class WholeView(View):
    """A view whose one batch has all masters, since a tensor can span several ranks' shards."""

    def save(self, stock: Stock) -> tuple[dict[str, Any], Record | None]:
        # Without groups, so that stock fails to load it, and does not go on with no state.
        without_state = overridden(
            self.store.inner_optimizer, state_dict=lambda: {"state": {}, "param_groups": []}
        )
        with self.calling():
            self._use_deepspeed_groups()
            with without_state:
                saved = stock()
            self.groups.use_all_params()
            return saved, self._record()

    def restore_by_name(self, records: Iterable[Record]) -> None:
        """Take the states that this rank is to hold from the owners' records."""
        index_of, stateful = self._indices_by_name(), self._stateful()
        with self.calling():
            self._take_entries()
            for record in records:
                set_scalars(self.optimizer, record["scalars"])
                for each, states in zip(stateful, record["states"], strict=True):
                    for name, state in states.items():
                        if self._holds(index := index_of[name]):
                            each.state[self.store.params[index]] = self._placed(state, index)

    def hand_on(self) -> Callable[[Any], Collection[Tensor]]:
        with self.calling():
            entries, earlier, before = self._take_entries(), self._holders(), set(self.store.params)

        def give(successor: WholeView) -> list[Tensor]:
            leaving = before.difference(self.store.params)
            lost = [param for own in entries for param in leaving if own.pop(param, None)]
            with successor.calling():
                successor._put_back(entries)
                successor._take_over(earlier)
                successor._adopt_state()
            return lost

        return give

    def _holders(self) -> Holders:
        return []

    def _take_over(self, earlier: Holders) -> None:
        """Fetch the states that this rank is to hold from those that have held them."""

    def _holds(self, index: int) -> bool:
        """Whether this rank has that parameter's state."""
        return True

    def _record(self) -> Record:
        index_of = self.store.index_of
        states = [
            {
                self.store.name_of(index_of[id(key)]): own
                for key, own in each.state.items()
                if id(key) in index_of and self._holds(index_of[id(key)])
            }
            for each in self._stateful()
        ]
        return {"states": states, "scalars": scalars_of(self.optimizer)}

    def _placed(self, state: Mapping[str, Any], index: int) -> dict[str, Any]:
        master = self.store.masters.master_of[index]
        return placed(state, master.tensor.device, self.optimizer.param_groups[master.group])

    def _adopt_state(self) -> None:
        """Convert a state that was made for the model's weights: on any device, and maybe in 16 bits."""
        store = self.store
        self.groups.use_all_params()
        positions.note(self.optimizer)  # If the layer was off when the engine was made.
        for each in self._stateful():
            for key, state in list(each.state.items()):
                if (index := store.index_of.get(id(key))) is None or not isinstance(state, dict):
                    continue
                tensors = [value for value in state.values() if isinstance(value, Tensor) and value.dim()]
                if not all(tensor.numel() for tensor in tensors) and full_shape(key).numel():
                    raise UnsupportedError(
                        f"{type(each).__name__} has made its state while ZeRO-3 had emptied the parameters. "
                        "Make it inside deepspeed.zero.GatheredParameters(list(model.parameters()))."
                    )
                master = self.store.masters.master_of[index].tensor
                if tensors and not self._holds(index):
                    del each.state[key]
                elif any(
                    tensor.device != master.device or tensor.dtype == key.dtype != master.dtype
                    for tensor in tensors
                ):
                    widen = partial(_widened, narrow=key.dtype, wide=master.dtype)
                    state.update(tree_map_only(Tensor, widen, self._placed(state, index)))

    def _refusing_gradients(self, name: str) -> Watching:
        def refuse(call: Call) -> None:
            if call.name == "grad":
                raise self._cannot_read_gradients(name)

        return Watching(before=refuse)

    def _cannot_read_gradients(self, name: str) -> UnsupportedError:
        return self._needs_more(f"{name}() reads gradients", "global")

    def _reset_groups(self) -> None:
        self.groups.use_all_params()

    def _is_own_entry(self, key: object) -> bool:
        return isinstance(key, Tensor) and id(key) not in self.store.masters.tensor_ids


def _widened(tensor: Tensor, narrow: torch.dtype, wide: torch.dtype) -> Tensor:
    return tensor.to(wide) if tensor.dtype == narrow else tensor


def broadcast(value: Any, source: int, device: torch.device, group: ProcessGroup | None = None) -> Any:
    """Broadcast a nest of containers. Its tensors go one by one, and arrive on the host."""
    is_source = dist.get_rank(group) == source
    value = flatten_subclasses(value) if is_source else None
    outline = [tree_map_only(Tensor, lambda tensor: tensor.to("meta"), value) if is_source else None]
    dist.broadcast_object_list(outline, group=group, group_src=source, device=device)

    def send(tensor: Tensor) -> Tensor:
        moved = tensor.new_empty(tensor.shape, device=device)
        if is_source:
            moved.copy_(tensor)
        dist.broadcast(moved.view(-1).view(torch.uint8), group=group, group_src=source)
        return tensor if is_source else moved.cpu()

    return unflatten_subclasses(tree_map_only(Tensor, send, value if is_source else outline[0]))
