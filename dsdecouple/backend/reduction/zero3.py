"""The reduction of ZeRO-3, which takes each gradient as it arrives, and a leaf module's all together."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from deepspeed.accelerator import get_accelerator
from deepspeed.utils import z3_leaf_parameter
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from dsdecouple.backend.masters.base import MasterWeights
from dsdecouple.backend.params import fill_missing_grads, is_gathered, requires_grad_flipped
from dsdecouple.backend.partitioning import params_in_bucket, replace_hook
from dsdecouple.backend.reduction.base import ZeroReduction
from dsdecouple.backend.wrapper import Wrapper
from dsdecouple.overrides import Stock, do_nothing, intercept, overridden, while_alive
from dsdecouple.requirements import require_in_code


class Zero3Reduction(ZeroReduction):
    """ZeRO-3's reduction. On a driven engine, each leaf module has a place in it that no branch changes."""

    reduces_zeros = False
    remedy_for_branches = (
        "On ZeRO-3, ranks may differ only inside a leaf module (set_z3_leaf_modules), and once "
        "engine.start_phases() has been called. DSDECOUPLE=1,lockstep names the module."
    )
    uses = """
        _DeepSpeedZeroOptimizer_Stage3__avg_scatter_contiguous_grads
        _DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads
        _leaf_module_hooks independent_gradient_partition_epilogue ipg_buckets leaf_parameters
        reduce_and_partition_stream reduce_ready_partitions_and_remove_grads
    """

    def __init__(self, wrapper: Wrapper, masters: MasterWeights) -> None:
        require_in_code(type(wrapper.optimizer).__module__, "ds_grad_is_ready")
        super().__init__(wrapper, masters)
        self.bucketed_on_arrival = {
            index for index, param in enumerate(wrapper.params) if not z3_leaf_parameter(param)
        }
        self._leaves: dict[object, list[int]] = {}
        """The parameters of each leaf module, by its hook."""
        self._due: set[int] = set()
        """Leaf modules' parameters whose gradient has come, or is known not to."""

    def watch(self) -> None:
        note_bucket = while_alive(self, Zero3Reduction._note_bucket)
        # Not `partition_grads`: DeepSpeed leaves stale gradients in place if that has been replaced.
        for name in ("avg_scatter_contiguous_grads", "avg_scatter_grads"):
            undo = intercept(self._optimizer, f"_DeepSpeedZeroOptimizer_Stage3__{name}", note_bucket)
            self._wrapper.cleanup.callback(undo)
        if self._wrapper.mode.is_driven:
            self._remove_leaf_hooks()
        if self._optimizer.reduce_and_partition_stream is None:
            return
        leaf_params = [param for param in self._wrapper.params if z3_leaf_parameter(param)]
        after = while_alive(self, Zero3Reduction._after_accumulation)
        hook = unserializable_hook(partial(after, do_nothing))
        with requires_grad_flipped([param for param in leaf_params if not param.requires_grad]):
            for param in leaf_params:
                self._wrapper.cleanup.callback(param.register_post_accumulate_grad_hook(hook).remove)

    def start_driving(self, unreduced: set[int]) -> None:
        self._remove_leaf_hooks()

    def forget_leaves(self) -> None:
        self._due.clear()

    # A backward.

    def note_plain(self, index: int, grad: Tensor) -> bool:
        if index in self.arrived or index not in self.bucketed_on_arrival or not grad.numel():
            return False
        self.usage.reached.add(index)
        self._before_bucketing(index)
        return True

    def before_accumulation(self, index: int, grad: Tensor | None) -> None:
        if index in self.bucketed_on_arrival:
            self._before_bucketing(index)
            if grad is None and self._wrapper.mode.is_driven:
                fill_missing_grads([self._wrapper.params[index]])  # Another rank may have one.
            return
        if self._wrapper.mode.is_driven:
            if index in self.arrived and not self._engine.inside_no_sync_ctxt:
                self.restart_backward()
            self._due.add(index)
        if (stream := self._stream_holding(index)) is not None:
            get_accelerator().current_stream().wait_stream(stream)

    def restart_backward(self) -> None:
        due, self._due = self._due, set()  # In the middle of a leaf module, ranks differ in these.
        super().restart_backward()
        self._due = due

    def in_epilogue(self, boundary: bool) -> AbstractContextManager[None]:
        stock = self._optimizer.independent_gradient_partition_epilogue

        def epilogue() -> None:  # No earlier: the end of coalesce_grad_reduction() buckets them itself.
            if self._wrapper.mode.is_driven:
                self.reduce_finished_leaves()
            else:
                self._bucket_stranded_leaf_gradients()
            stock()

        return overridden(self._optimizer, independent_gradient_partition_epilogue=epilogue)

    # Leaf modules.

    def reduce_finished_leaves(self) -> None:
        if not self._due:
            return
        due, self._due, params = self._due, set(), self._wrapper.params
        for indices in self._leaves.values():
            if not due.isdisjoint(indices):
                for index in (each for each in indices if each in due or each not in self.arrived):
                    if index in self.buffer.with_gradient:
                        fill_missing_grads([params[index]])
                        self.note_arrived(index)
                        self._optimizer.reduce_ready_partitions_and_remove_grads(params[index])

    def gate_leaf_hooks(self, gate: Callable[..., None]) -> None:
        handles, leaves = self._optimizer._leaf_module_hooks, self._optimizer.leaf_parameters.values()
        for handle, params in zip(handles, leaves, strict=True):
            hooks, indices = handle.hooks_dict_ref(), [self._wrapper.index_of[id(param)] for param in params]
            if handle.id in hooks:  # Not if it was destroyed while the layer was off.
                self._wrapper.cleanup.callback(replace_hook, hooks, handle.id, hooks[handle.id])
                self._leaves[hooks[handle.id]] = indices
                hooks[handle.id] = partial(gate, hooks[handle.id])

    def prepare_leaf(self, hook: object) -> bool:
        if self._wrapper.mode.is_driven:  # The forward came before the first phase call.
            return False
        indices = self._leaves[hook]
        params = [self._wrapper.params[index] for index in indices]
        if not all(map(is_gathered, params)):
            # With no gradient for its input, it fires before the module's backward, and would fail.
            fill_missing_grads(param for param in params if param.requires_grad)
            return False
        for index in indices:
            self._before_bucketing(index)
        return True

    def _remove_leaf_hooks(self) -> None:
        # Where such a hook fires depends on the branch, and it makes zeros for an unused output.
        for handle in self._optimizer._leaf_module_hooks:
            if (hook := handle.hooks_dict_ref().pop(handle.id, None)) is not None:
                self._wrapper.cleanup.callback(handle.hooks_dict_ref().__setitem__, handle.id, hook)

    def _after_accumulation(self, _stock: object, param: Tensor) -> None:
        if (stream := self._stream_holding(self._wrapper.index_of[id(param)])) is not None:
            stream.wait_stream(get_accelerator().current_stream())

    def _stream_holding(self, index: int) -> Any:
        """The reductions' stream, if it may be working on this gradient of a leaf module already."""
        return self._optimizer.reduce_and_partition_stream if index in self.arrived else None

    def _bucket_stranded_leaf_gradients(self) -> None:
        """Reduce what a leaf module's hook has missed: it fires with its input's gradient, or never."""
        optimizer = self._optimizer
        for params in optimizer.leaf_parameters.values():
            if all(param.grad is None for param in params):
                continue
            waiting = {param.ds_id for bucket in optimizer.ipg_buckets.values() for param in bucket.params}
            stranded = [param for param in params if param.ds_id not in waiting]
            if any(param.grad is not None for param in stranded):
                fill_missing_grads(stranded)  # Another rank may have used them.
                for param in stranded:
                    optimizer.reduce_ready_partitions_and_remove_grads(param)

    def _note_reduced(self, index: int) -> None:
        """Leave it to `_note_bucket()`: ranks may differ in the order within a bucket that gets sorted."""

    def _note_bucket(self, stock: Stock, grads: object, dtype: object) -> Any:
        """Add a bucket to the checksum, in the order in which it is about to be reduced."""
        index_of, params = self._wrapper.index_of, params_in_bucket(self._optimizer, dtype)
        self.checksum = hash((self.checksum, *(index_of.get(id(param), -1) for param in params)))
        return stock(grads, dtype)
