"""One engine's gradient as PyTorch would hold it: norms and edits, written once over shards."""

import math
import zlib
from collections.abc import Collection, Mapping
from typing import Protocol

import torch
from torch import Tensor

from dsdecouple.backend.store import Store
from dsdecouple.devices.transfers import Readout
from dsdecouple.errors import RankMismatchError
from dsdecouple.gradients.agreement import Agreement
from dsdecouple.gradients.gathering import gather_gradients
from dsdecouple.gradients.norms import Measurement, find_non_finite, measure
from dsdecouple.gradients.wholes import Wholes
from dsdecouple.shards import Shard, Shards, clamp_all, rebase_all, write_all

Selection = Collection[int] | None
"""Indices of parameters, or None for all."""

_TORCH_CLIP_EPSILON = 1e-6
_LOOK = "a read or an edit of the gradient"


class Holder(Protocol):
    """What has given the gradient to the program as `.grad`."""

    def store_edits(self, selection: Selection) -> None:
        """Bring the shards up to date with the program's whole tensors."""

    def dropping(self, selection: Selection) -> None:
        """Leave the program's tensors as they are, since these gradients are about to go."""


class Ledger:
    """Keeps what is known about the gradient in step with every change to it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.revision = 0
        """A count of the changes of the gradient."""
        self.agreement = Agreement(store)
        self.wholes = Wholes()
        self.forget()

    def follow(self, holder: Holder) -> None:
        self._holder = holder

    def clear(self) -> None:
        """Note that the gradient has been dropped, which lowers the loss scale after an overflow."""
        try:
            self.lower_scale_once()
        finally:
            self.forget()

    def forget(self) -> None:
        """Forget the gradient, and leave the loss scale alone, as after stock's update."""
        self.agreement.forget()
        self.overflowed = False
        self._scale_lowered = False
        self._non_finite: list[int] = []
        """The parameters whose gradient was not finite when that was first seen."""
        self._has_spread = False
        """A clip has since made it so everywhere."""
        self.history = 0
        """A checksum of the thresholds and factors that have changed the gradient."""
        self.note_backward()

    def note_backward(self) -> None:
        self._are_names_final = self._has_spread
        self._overflow_checked = not self.store.loss_scale.active
        self.is_complete = False
        """The shards lack nothing, and any overflow has been noted."""
        self._before_assignment: Shards = {}
        """For each shard that has been overwritten, one number that is finite if the shard was."""
        self.note_edit()

    def note_edit(self) -> None:
        self.revision += 1
        self._known_norm: float | None = None
        """The 2-norm, while all ranks are known to hold a finite gradient that they agree on."""
        self._last_clip: tuple[float, float] | None = None
        """The 2-norm before and after the latest change, if that was a clip of the whole gradient."""

    def meet(self, call: str, selection: Selection = None) -> None:
        """Serve the other ranks' reads, and raise unless all make this call, on the same gradient."""
        self.store_edits(selection)
        self.agreement.meet(call)
        if self.store.gradients.has_gradient():
            self.agreement.note_shared()

    def norm(self, norm_type: float, selection: Selection = None) -> float:
        self.meet("a norm", selection)
        return self._measure(norm_type, selection).norms[0]

    def norms(self, norm_type: float) -> list[float]:
        self.meet("grad_norms()")
        return self._measure(norm_type, per_param=True).norms

    def clip_norm(self, max_norm: float, norm_type: float, selection: Selection) -> float:
        self.meet("a clip", selection)
        call = ("max_norm", max_norm, norm_type, _ordered(selection))
        norm = self._measure(norm_type, selection, call=call).norms[0]
        coefficient = clip_coefficient(max_norm, norm)
        if coefficient == 1.0:
            return norm
        known_norm = self._known_norm
        self._multiply(coefficient, selection)
        if known_norm is not None and selection is None and norm_type == 2.0:
            self._known_norm = norm * coefficient
            self._last_clip = (norm, self._known_norm)
        return norm

    def scale(self, factor: float, selection: Selection) -> None:
        self._before_edit(selection, "factor", factor)
        if math.isnan(factor):  # Of a clip together with other gradients.
            self.non_finite()
        self._multiply(factor, selection)

    def clip_value(self, clip_value: float, selection: Selection) -> None:
        self._before_edit(selection, "clip_value", clip_value)
        self.complete()
        bound, clamped = clip_value / self.store.gradients.inverse_scale, []
        for shard in self._collect(selection):
            if shard.data.dtype == torch.float16:
                self._write(shard, shard.read().clamp_(-clip_value, clip_value))
            elif bound <= torch.finfo(shard.data.dtype).max:
                clamped.append(shard)
        rebase_all(clamped, self.store.gradients.inverse_scale)
        clamp_all(clamped, bound)
        self.wholes.change(selection, lambda whole: whole.clamp_(-clip_value, clip_value))
        self.note_edit()

    def complete(self) -> None:
        """Get ready for an edit that would hide an overflow, or that a late gradient would escape."""
        self._check_overflow()
        self.store.gradients.collect(())
        reduction = self.store.reduction
        if (
            reduction.may_have_late
            and not self.is_complete
            and self.agreement.on_any_rank(bool(reduction.late))
        ):
            self.settle()
        self.is_complete = True

    def gather(self, indices: Collection[int]) -> dict[int, Tensor]:
        """Whole fp32 copies of those of these gradients that exist."""
        self.meet("get_grad() or gathered_grads()", indices)
        self._check_overflow()
        gradients, reduction = self.store.gradients, self.store.reduction
        shards = gradients.collect(indices)
        doubted = reduction.usage.in_doubt.intersection(indices)
        if any(reduction.placements[index].sharded_over is None for index in doubted):
            self.settle()  # The gather makes no collective for the flags to ride on.
        return dict(gather_gradients(self.store, shards, gradients.with_gradient.intersection(indices)))

    def settle(self) -> None:
        """Have the ranks compare now what they would at the next norm."""
        self.store.gradients.collect(())
        if self.agreement.meet_if(_LOOK, lambda: not self.store.reduction.is_settled):
            self._measure(2.0, ())

    def assign(self, gradients: dict[int, Tensor]) -> None:
        """Replace gradients. A shard that would get the values it has keeps its bits."""
        self._check_overflow()
        shards = self.store.gradients.ensure_gradients(gradients)
        for shard in _select(shards, gradients):
            current = shard.read()
            values = shard.slice_of(gradients[shard.slot.index].detach())
            if not torch.equal(values.to(current.device), current.float()):
                self._before_assignment.setdefault(shard.slot.index, Shard(shard.slot, current.sum(), 1.0))
                self._write(shard, values.to(current))
        for index, values in gradients.items():
            self.wholes.change([index], lambda whole: whole.copy_(values))  # noqa: B023 (called at once)
        self.note_set(gradients)

    def note_set(self, indices: Collection[int]) -> None:
        """Note that one of the engine's calls has set these gradients, to values that are not compared."""
        for index in indices:
            self.agreement.note_replaced(index, "set")
        self.note_edit()

    def store_edits(self, selection: Selection) -> None:
        self._holder.store_edits(selection)

    @torch.no_grad()
    def overwrite(self, gradients: Mapping[int, Tensor]) -> None:
        """Give the shards the values of these whole tensors, which are the program's `.grad`."""
        shards = _select(self.store.gradients.ensure_gradients(gradients), gradients)
        self._write_all(shards, [shard.slice_of(gradients[shard.slot.index]) for shard in shards])

    def write(self, index: int, values: Tensor) -> None:
        """Give this rank's shard of one gradient these true values."""
        shards = self._collect([index])
        self._write_all(shards, [values] * len(shards))

    def unscale(self) -> None:
        self._check_overflow()
        if self.store.gradients.uses_dot_grad:  # `.grad` is torch's own from here on.
            self.store_edits(None)
            self.wholes.remove(None)
        self.store.gradients.unscale()

    def drop(self, indices: Collection[int]) -> None:
        self._before_clearing(indices, "None")
        self._holder.dropping(indices)
        self.store.gradients.drop(indices)
        self.note_edit()

    def zero(self, indices: Collection[int]) -> None:
        self._before_clearing(indices, "zero")
        self.store.gradients.zero(indices)
        self.wholes.change(indices, Tensor.zero_)
        self.note_edit()

    def norm_for_update(self, *, along: Readout) -> float:
        """The 2-norm before the last clip, or `inf` if the gradient must not be applied."""
        norm, last_clip = self._known_norm, self._last_clip
        if norm is None or self.store.gradients.uses_dot_grad:
            measurement = self._measure(2.0, along=along)
            norm = measurement.norms[0] if measurement.finite else math.inf
        if self.overflowed:
            return math.inf
        # Under ZeRO-0 the loop may have edited `.grad` since.
        if last_clip is not None and math.isclose(norm, last_clip[1], rel_tol=self._rounding()):
            return last_clip[0]
        return norm

    def non_finite(self) -> list[int]:
        """The parameters whose gradient was not finite before any clip. All ranks call this."""
        if not self._are_names_final:
            shards = self._collect(None)
            # A clip in `gathered_grads()` comes back as an assignment of every gradient.
            earlier = [self._before_assignment.get(shard.slot.index, shard) for shard in shards]
            found = find_non_finite(self.store, earlier) or find_non_finite(self.store, shards)
            # An overflow holds after the loop has mended it.
            self._non_finite = found or (self._non_finite if self.overflowed else [])
            self._are_names_final = True
        return self._non_finite

    def note_overflow(self) -> None:
        """Note the overflow of another gradient, which is applied together with this one."""
        self.overflowed = True

    def note_skipped(self) -> None:
        self._has_spread = False
        self.lower_scale_once()

    def lower_scale_once(self) -> None:
        if self.overflowed and not self._scale_lowered:
            self._scale_lowered = True
            self.store.loss_scale.lower()

    def _rounding(self) -> float:
        dtypes = {self.store.params[index].dtype for index in self.store.gradients.with_gradient}
        return max([1e-5, *(torch.finfo(dtype).eps for dtype in dtypes)])

    def _before_edit(self, selection: Selection, *values: object) -> None:
        self.store_edits(selection)
        self._check_overflow()
        self.history = _checksum((self.history, values, _ordered(selection)))

    def _before_clearing(self, indices: Collection[int], how: str) -> None:
        self._check_overflow()
        for index in self.store.gradients.with_gradient.intersection(indices):
            self.agreement.note_replaced(index, how)

    def _check_overflow(self) -> None:
        gradients = self.store.gradients
        if self.agreement.meet_if(_LOOK, lambda: not self._overflow_checked and gradients.has_gradient()):
            self._measure(2.0)

    def _multiply(self, factor: float, selection: Selection) -> None:
        uses_dot_grad, inverse_scale = self.store.gradients.uses_dot_grad, self.store.gradients.inverse_scale
        self._has_spread |= self._are_names_final and not abs(factor) > 0
        in_place = []
        for shard in self._collect(selection):
            shard.factor *= factor
            if not uses_dot_grad:
                shard.bound_factor()
            elif abs(shard.factor) > inverse_scale and shard.data.dtype == torch.float16:
                self._write(shard, shard.read())
            else:
                in_place.append(shard)
        rebase_all(in_place, inverse_scale)
        for shard in _select(self.store.reduction.late, selection):
            shard.factor *= factor
        if factor != 1.0:
            self.wholes.change(selection, lambda whole: whole.mul_(factor))
        self.note_edit()

    def _collect(self, selection: Selection) -> list[Shard]:
        return _select(self.store.gradients.collect(selection), selection)

    def _write(self, shard: Shard, values: Tensor) -> None:
        shard.write(values, self.store.gradients.inverse_scale, strict=self.store.gradients.uses_dot_grad)

    def _write_all(self, shards: list[Shard], values: list[Tensor]) -> None:
        if self.store.gradients.uses_dot_grad:
            for shard, own in zip(shards, values, strict=True):
                self._write(shard, own.float())
        else:
            write_all(shards, values, self.store.gradients.inverse_scale)
        self.note_edit()

    def _measure(
        self,
        norm_type: float,
        selection: Selection = None,
        *,
        per_param: bool = False,
        call: object = None,
        along: Readout | None = None,
    ) -> Measurement:
        # The first look at a scaled gradient covers all of it, to find an overflow before an edit hides it.
        covered = selection if self._overflow_checked else None
        shards = self._collect(covered)
        checksums = _checksum(self.store.reduction.checksum), self.history, _checksum(call)
        measurement = measure(
            self.store, shards, norm_type, selection, checksums, per_param=per_param, along=along
        )
        reductions_agreed, history_agreed, call_agreed = measurement.agreed
        if not reductions_agreed:
            raise RankMismatchError(
                "The ranks' losses have reached different parameters, or in a different order, and ZeRO has "
                "reduced them against each other. Call zero_grad(). "
                f"{self.store.reduction.remedy_for_branches}"
            )
        if not history_agreed:
            raise RankMismatchError(
                "The ranks gave different arguments to scale_grads_() or clip_grad_value_(), or not all of "
                "them called it, so this gradient is unusable. Call zero_grad(), and give every rank the "
                "same factor, clip_value and params (all-reduce a token count first). A clip by norm that "
                "includes a tensor outside the model does that too, as each rank has its own gradient for "
                "it: all-reduce that first, or register the tensor in the model."
            )
        if not call_agreed:
            raise RankMismatchError(
                "max_norm, norm_type or params differs between ranks, and nothing was clipped. "
                "Give every rank the same values."
            )
        if measurement.flags and self.store.gradients.apply_usage_flags(measurement.flags):
            self.revision += 1
            return self._measure(norm_type, selection, per_param=per_param)
        if self.store.mode.is_driven:
            self.store.gradients.drop_unused()
        if not self._overflow_checked:
            self._overflow_checked = True
            self.overflowed |= not measurement.finite
        self.is_complete = True
        if not measurement.finite:
            self.non_finite()
        elif selection is None and not self.overflowed:
            self._are_names_final = self._has_spread = False  # The loop may have mended it.
        if measurement.finite and selection is None and norm_type == 2.0:
            self._known_norm = math.hypot(*measurement.norms)
        return measurement


def clip_coefficient(max_norm: float, norm: float) -> float:
    """torch's, which is NaN for a NaN norm."""
    ratio = 1.0 if max_norm == math.inf else max_norm / (norm + _TORCH_CLIP_EPSILON)
    return 1.0 if ratio > 1.0 else ratio


def _select(shards: Shards, selection: Selection) -> list[Shard]:
    if selection is None:
        return list(shards.values())
    return [shards[index] for index in selection if index in shards]


def _ordered(selection: Selection) -> list[int] | None:
    return None if selection is None else sorted(selection)


def _checksum(value: object) -> int:
    return zlib.crc32(repr(value).encode())
