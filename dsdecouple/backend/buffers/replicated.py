"""What the buffers have in common that hold the whole gradient on every rank."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from dsdecouple.backend.buffers.base import GradientBuffer
from dsdecouple.backend.params import fill_missing_grads
from dsdecouple.backend.reduction.replicated import AllReduce
from dsdecouple.devices.transfers import upload
from dsdecouple.overrides import overridden
from dsdecouple.requirements import uses

uses("engine", "_reduce_non_expert_gradients communication_data_type")


class ReplicatedBuffer(GradientBuffer):
    """A gradient that one all-reduce finishes."""

    _reduction: AllReduce

    @contextmanager
    def _comparing_usage(self) -> Iterator[None]:
        """Have the usage flags travel as one more tensor in the all-reduce that DeepSpeed makes within."""
        engine, reduction, params = self._engine, self._reduction, self._wrapper.params
        # They could change a stock loop's order of summation.
        if not (self._wrapper.mode.is_driven and (reduction.usage.in_doubt or reduction.dormant)):
            yield
            return
        stock, own, message = engine._reduce_non_expert_gradients, reduction.usage_flags(), []

        def reduce(grads: list[Tensor], elements_per_buffer: int) -> None:
            dtype = grads[0].dtype if grads else engine.communication_data_type
            message.append(upload(own, dtype, engine.device))
            stock([*message, *grads], elements_per_buffer)
            unfrozen = reduction.mark_unfrozen(message[0].tolist()) if reduction.dormant else set()
            if left_out := sorted(unfrozen - self.with_gradient):
                self.with_gradient |= unfrozen
                fill_missing_grads(params[index] for index in left_out)
                stock([params[index].grad for index in left_out], elements_per_buffer)

        with overridden(engine, _reduce_non_expert_gradients=reduce):
            yield
        if message:
            must_wait = reduction.lacks_any(reduction.usage.in_doubt) or reduction.has_frozen
            self.apply_usage_flags(message[0].tolist() if must_wait else own)
            self.drop_unused()
