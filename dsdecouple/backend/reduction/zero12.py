"""The reduction of `DeepSpeedZeroOptimizer`: ZeRO-1 and ZeRO-2."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from deepspeed.runtime.zero import stage_1_and_2
from torch import Tensor

from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.reduction.base import ZeroReduction
from dsdecouple.backend.reduction.zero12_buckets import OrderedBuckets
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.errors import PhaseOrderError
from dsdecouple.overrides import Stock, added, do_nothing, intercept, overridden, while_alive
from dsdecouple.requirements import is_before, require_in_code
from dsdecouple.shards import Shards


class Zero12Reduction(ZeroReduction):
    """A reduction in buckets, which fill as gradients arrive on ZeRO-2, and at a window's end on ZeRO-1."""

    uses = """
        _fill_param_grad_accum_attribute _get_flat_partition_unpadded>=0.20.2 get_flat_partition
        get_gradient_for_reduction get_param_id gradient_accumulation_dtype ipg_buckets overlap_comm
        overlapping_partition_gradients_reduce_epilogue params_already_reduced partition_gradients
        process_gradients reduce_bucket_size reduce_independent_p_g_buckets_and_remove_grads reduce_ipg_grads
        reduce_ready_partitions_and_remove_grads setup_buckets use_grad_accum_attribute
    """

    def __init__(self, wrapper: Wrapper, masters: MasterWeights) -> None:
        require_in_code(type(wrapper.optimizer).__module__, "ds_grad_is_ready")
        super().__init__(wrapper, masters)
        self.is_stage_2 = bool(self._optimizer.partition_gradients)
        self._buckets: OrderedBuckets | None = None
        """On several ranks, from the first phase call on."""
        if self.is_stage_2 or self._optimizer.overlap_comm:
            self.bucketed_on_arrival = range(len(wrapper.params))

    def watch(self) -> None:
        optimizer, cleanup = self._optimizer, self._wrapper.cleanup
        if is_before("0.19.7") and not self._taken_for_muon():
            handler = while_alive(optimizer, _past_the_state)
            cleanup.callback(intercept(optimizer, "get_flat_partition", handler))
        if is_before("0.19.8"):
            cleanup.callback(intercept(optimizer, "buffered_reduce_fallback", _reduce_on_any_device))
        if self._wrapper.mode.is_driven:
            self._watch_driven()

    def require_can_drive(self) -> None:
        if self._taken_for_muon() and self.buffer.with_gradient:
            raise PhaseOrderError(
                "ZeRO has taken this optimizer for its own Muon, because of its name and the parameters' "
                "use_muon, and has altered the gradient. Call engine.start_phases() before the first "
                "backward."
            )

    def start_driving(self, unreduced: set[int]) -> None:
        if self._engine.seq_dp_world_size > 1:
            self._buckets = OrderedBuckets(self._wrapper, self._masters, self)
            if not self.is_stage_2:
                self._buckets.expect(unreduced - self.arrived)
        self._watch_driven()

    # Which parameters were used.

    def expect(self, indices: Iterable[int]) -> set[int]:
        expected = super().expect(indices)
        if self._buckets is not None:
            self._buckets.expect(expected)
        return expected

    def usage_flags(self) -> list[float]:
        return super().usage_flags() + ([] if self._buckets is None else self._buckets.flags())

    def apply_usage_flags(self, flags: Sequence[float]) -> set[int]:
        late = set() if self._buckets is None else self._buckets.apply_flags(flags[self._flags.size + 1 :])
        super().apply_usage_flags(flags)
        return late

    def forget(self) -> None:
        super().forget()
        if self._buckets is not None:
            self._buckets.forget()

    # A backward.

    def allow_plain(self, task: int) -> None:
        if self.orders_buckets or not self.bucketed_on_arrival:
            super().allow_plain(task)

    def note_plain(self, index: int, grad: Tensor) -> bool:
        if index in self.arrived:
            return False
        self.usage.reached.add(index)
        if self._buckets is not None and self.bucketed_on_arrival:
            self._buckets.incoming[index] = None
        return True

    def before_accumulation(self, index: int, grad: Tensor | None) -> None:
        if self._buckets is None:
            if self._wrapper.mode.is_driven and self._engine.inside_no_sync_ctxt:
                self.tell_boundary(False)  # Or `overlap_comm` fills buckets that no epilogue empties.
            super().before_accumulation(index, grad)
        elif self.bucketed_on_arrival:
            self._buckets.before_accumulation(index)

    @contextmanager
    def in_epilogue(self, boundary: bool) -> Iterator[None]:
        optimizer = self._optimizer
        if not (boundary or self.is_stage_2):
            yield
            return
        optimizer.setup_buckets()  # DeepSpeed leaves this to the first gradient, and there may be none.
        if self._buckets is None:
            with nullcontext() if self.is_stage_2 else self._with_earlier_gradients():
                yield
            return
        self._buckets.finish()
        optimizer.setup_buckets()
        with overridden(optimizer, reduce_ready_partitions_and_remove_grads=do_nothing):
            yield

    # The order of the buckets.

    @property
    def orders_buckets(self) -> bool:
        return self._buckets is not None

    @property
    def is_streaming(self) -> bool:
        return self._buckets is not None and self._buckets.stream is not None

    @property
    def holds_gradients(self) -> bool:
        """Whether some rank may have a gradient that it has not handed to DeepSpeed."""
        return self._buckets is not None and bool(self._buckets.unreduced)

    def streaming_buckets(self) -> OrderedBuckets | None:
        if self.is_streaming or not self.bucketed_on_arrival or self._engine.inside_no_sync_ctxt:
            return None
        return self._buckets if self.is_stage_2 or self._engine.is_gradient_accumulation_boundary() else None

    @property
    def late(self) -> Shards:
        return {} if self._buckets is None else self._buckets.late

    @property
    def may_have_late(self) -> bool:
        return self._buckets is not None and not self._buckets.is_settled

    def drop_late(self, indices: Collection[int]) -> None:
        if self._buckets is not None:
            self._buckets.drop_late(indices)

    def _watch_driven(self) -> None:
        optimizer, cleanup = self._optimizer, self._wrapper.cleanup
        if tagged := self._taken_for_muon():
            for name in {"get_flat_partition", "_get_flat_partition_unpadded"}.intersection(dir(optimizer)):
                cleanup.callback(intercept(optimizer, name, partial(_untagged, tagged)))
        if (buckets := self._buckets) is not None and self.bucketed_on_arrival:
            cleanup.enter_context(added(optimizer, process_gradients=buckets.gradient_hook()))

    def _taken_for_muon(self) -> list[Tensor]:
        """The parameters in whose gradient ZeRO puts its own Muon's update, going by names alone."""
        is_named_so = "muon" in type(self._wrapper.inner_optimizer).__name__.lower()
        return [param for param in self._wrapper.params if is_named_so and getattr(param, "use_muon", False)]

    def _with_earlier_gradients(self) -> AbstractContextManager[None]:
        """Have ZeRO-1 reduce all gradients that exist. With `overlap_comm` it takes the last backward's."""
        optimizer = self._optimizer
        stock = optimizer.overlapping_partition_gradients_reduce_epilogue
        for _, index in self._unbucketed():
            self._note_reduced(index)

        def epilogue() -> None:  # No earlier: the end of coalesce_grad_reduction() buckets them itself.
            for position, index in self._unbucketed() if optimizer.overlap_comm else ():
                optimizer.reduce_ready_partitions_and_remove_grads(self._wrapper.params[index], position)
            stock()

        return overridden(optimizer, overlapping_partition_gradients_reduce_epilogue=epilogue)

    def _unbucketed(self) -> Iterator[tuple[int, int]]:
        """The group and the index of each parameter with a gradient that no bucket has taken."""
        optimizer = self._optimizer
        waiting = {entry[2] for bucket in optimizer.ipg_buckets.values() for entry in bucket.params}
        for position, master in enumerate(self._masters):
            for index in master.indices:
                param = self._wrapper.params[index]
                param_id = optimizer.get_param_id(param)
                taken = param_id in waiting or optimizer.params_already_reduced[param_id]
                if not taken and optimizer.get_gradient_for_reduction(param) is not None:
                    yield position, index


def _reduce_on_any_device(stock: Stock, *args: Any, **kwargs: Any) -> None:
    """Run stock's fallback, which sorts gradients by names of types that no CPU tensor has, by dtype."""

    def by_dtype(tensors: list[Tensor]) -> list[list[Tensor]]:
        dtypes = (torch.float16, torch.float32, torch.float64, torch.bfloat16)
        return list(filter(None, ([each for each in tensors if each.dtype == dtype] for dtype in dtypes)))

    with overridden(stage_1_and_2, split_half_float_double=by_dtype):
        stock(*args, **kwargs)


def _past_the_state(optimizer: Any, stock: Stock, *args: Any, **kwargs: Any) -> Any:
    """Run stock without the optimizer's state, to which its search for Muon's momentum would add entries."""
    groups = [{"params": [None]}] * len(optimizer.bit16_groups)
    with overridden(optimizer, optimizer=SimpleNamespace(param_groups=groups, state={None: {}})):
        return stock(*args, **kwargs)


def _untagged(params: list[Tensor], stock: Stock, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for param in params:
            stack.enter_context(added(param, use_muon=False))
        return stock(*args, **kwargs)
