"""The views for an optimizer that looks across tensors: all of them on every rank, as on DDP."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsdecouple.backend.params import full_shape
from dsdecouple.errors import UnsupportedError
from dsdecouple.gradients.gathering import gather
from dsdecouple.optimizers.groups import borrowed, lend_each, nested, take_back
from dsdecouple.optimizers.methods import own_methods
from dsdecouple.optimizers.view import Record, master_views
from dsdecouple.optimizers.whole import WholeView, broadcast
from dsdecouple.overrides import Stock
from dsdecouple.shards import Master, Shard, Shards, Slot


class GlobalView(WholeView):
    """A view in which every rank steps all tensors, and keeps its own part of the result."""

    fires_hooks = False

    def call(self, name: str, work: Callable[[], Any]) -> tuple[bool, Any]:
        store = self.store
        if store.loss_scale.active:
            with self.calling(), self._whole({}, ()), self._refusing_gradients(name):
                return True, work()
        gradients, has_gradient = store.gradients, store.gradients.has_gradient()
        if has_gradient:
            gradients.collect()
        shards, used = (gradients.aligned(), gradients.with_gradient) if has_gradient else ({}, set())
        with self.calling(), self._whole(shards, used):
            return True, work()

    def restore(self, record: Record) -> None:
        device = self.store.engine.device
        if "states" in record:  # Each owner has its own.
            self.restore_by_name(broadcast(record, rank, device) for rank in range(dist.get_world_size()))
        else:
            self.load(broadcast(record["state_dict"], 0, device))

    def load(self, state_dict: Any) -> None:
        with self.calling(), self._as_masters():
            self.groups.use_all_params()
            self.optimizer.load_state_dict(state_dict)

    def gather_states(self, indices: Collection[int]) -> AbstractContextManager[None]:
        return nullcontext()

    def step(self, batch: Sequence[Master]) -> None:
        with self._whole(self.store.gradients.aligned(), self.store.gradients.with_gradient):
            self.optimizer.step()

    @contextmanager
    def _whole(self, shards: Shards, used: Collection[int]) -> Iterator[None]:
        store, views = self.store, master_views(self.store)
        slots = store.masters.slot_of
        weights = self._gather({index: Shard(slots[index], view, 1.0) for index, view in views.items()})
        grads = self._gather(shards, used)
        with borrowed(store.params):
            lend_each(
                store.params, ((weights.pop(at), grads.pop(at, None)) for at in range(len(store.params)))
            )
            self.groups.use_all_params()
            yield
            for index, view in views.items():
                self._write(take_back(store.params[index]), slots[index], view)

    def _write(self, whole: Tensor, slot: Slot, view: Tensor) -> None:
        view.copy_(whole.reshape(-1).narrow(0, slot.start, slot.numel))

    def _gather(self, shards: Shards, indices: Collection[int] | None = None) -> dict[int, Tensor]:
        masters = (
            self.store.masters.master_of
            if indices is None
            else {at: self.store.masters.master_of[at] for at in indices}
        )
        wholes = gather(self.store, shards, {at: master.sharded_over for at, master in masters.items()})
        return {index: whole.to(masters[index].tensor) for index, whole in wholes}

    @contextmanager
    def _as_masters(self) -> Iterator[None]:
        """Give the parameters their masters' dtype and device, to which torch casts a state that it loads."""
        params = self.store.params
        like = [
            self.store.masters.master_of[at].tensor.new_zeros(()).expand(full_shape(p))
            for at, p in enumerate(params)
        ]
        with borrowed(params):
            lend_each(params, ((each, None) for each in like))
            yield

    def _record(self) -> Record:
        return {"state_dict": self.optimizer.state_dict() if dist.get_rank() == 0 else None}

    def _cannot_read_gradients(self, name: str) -> UnsupportedError:
        return UnsupportedError(
            f"{type(self.optimizer).__name__}.{name}() reads gradients outside step(), where nothing would "
            "notice an overflow or adjust the loss scale. Train in bf16 or fp32."
        )

    def _is_partial(self, key: object) -> bool:
        return False


class CopiesView(GlobalView):
    """The view on ZeRO-0, where each parameter has a whole master. The checkpoint stays DeepSpeed's."""

    def close(self) -> None:
        self.is_in_call = True
        self._rekey(
            {
                param: self.store.masters.master_of[index].tensor
                for index, param in enumerate(self.store.params)
            }
        )
        super().close()

    def save(self, stock: Stock) -> tuple[dict[str, Any], Record | None]:
        with self.as_saved():
            return stock(), {} if own_methods(self.optimizer) else None

    @contextmanager
    def as_saved(self) -> Iterator[None]:
        """Leave frozen parameters out of the groups, as DeepSpeed does: torch numbers states by place."""
        with self.calling(), self._as_masters():
            self.groups.use_only_params(self.store.params)
            entries = [
                {
                    key: each.state.pop(key)
                    for key in list(each.state)
                    if torch.is_tensor(key) and id(key) not in self.store.index_of
                }
                for each in self._stateful()
            ]
            try:
                yield
            finally:
                self._put_back(entries)

    def _gather(self, shards: Shards, indices: Collection[int] | None = None) -> dict[int, Tensor]:
        if indices is None:
            return {index: master.tensor.detach() for index, master in self.store.masters.master_of.items()}
        masters = [self.store.masters.master_of[index] for index in indices]
        return dict(zip(indices, self.store.gradients.of(masters), strict=True))

    def _write(self, whole: Tensor, slot: Slot, view: Tensor) -> None:
        # It is the same, unless the optimizer has made another.
        self.store.masters.master_of[slot.index].tensor.data = whole

    def _adopt_state(self) -> None:
        super()._adopt_state()
        self._rekey(
            {
                master.tensor: self.store.params[index]
                for index, master in self.store.masters.master_of.items()
            }
        )

    def _rekey(self, keys: Mapping[Tensor, Tensor]) -> None:
        outer = set(map(id, self.optimizer.param_groups))
        for each in nested(self.optimizer):
            if "state" in vars(each) and not outer.isdisjoint(map(id, each.param_groups)):
                state = each.state
                state.update(
                    {keys[key]: state.pop(key) for key in list(state) if torch.is_tensor(key) and key in keys}
                )
