"""What the rounding to 16 bits cuts off an edit of a weight. It is kept for the master weights.

Without it, a small edit such as `param.mul_(0.9999)` would change nothing.
"""

import torch
from torch import Tensor

_REMAINDER = "_dsdecouple_remainder"
_RELATIVE = {"add", "addcdiv", "addcmul", "div", "lerp", "mul", "sub"}


class Remainder:
    """One weight's, since its master was last written, for the elements in `span`."""

    def __init__(self, param: Tensor, span: range) -> None:
        self.span = span
        self.values: Tensor | None = None
        self.is_relative = True
        """Whether every edit has only scaled or shifted the weight, so that the master's own bits stay."""
        vars(param)[_REMAINDER] = self

    @staticmethod
    def of(param: Tensor) -> "Remainder | None":
        return vars(param).get(_REMAINDER)

    def note(self, function: str, start: int, before: Tensor, exact: Tensor) -> None:
        """Note an edit of the 16-bit elements from `start` on, whose result is `exact`."""
        function = function.removeprefix("_foreach_").rstrip("_")
        first, last = max(start, self.span.start), min(start + exact.numel(), self.span.stop)
        if self.values is None:
            self.values = torch.zeros(len(self.span), dtype=torch.float32, device=before.device)
        self.is_relative &= function in _RELATIVE
        if first < last:
            own = self.values[first - self.span.start : last - self.span.start]
            before, exact = (
                each.reshape(-1)[first - start : last - start].to(own.device) for each in (before, exact)
            )
            after = exact.to(before.dtype)
            own.mul_(0 if function == "copy" else _is_close(after, before, function in _RELATIVE))
            own.add_((exact - after).nan_to_num(0, 0, 0))

    def apply(self, master: Tensor, weight: Tensor) -> None:
        """Give this rank's part of the master the edits that the same part of the weight has had."""
        assert self.values is not None
        before = master.to(weight.dtype)
        exact = weight + self.values.to(master.device).view(master.shape)
        master.copy_(
            torch.where(_is_close(weight, before, self.is_relative), master + (exact - before), exact)
        )

    def clear(self) -> None:
        self.values, self.is_relative = None, True


def _is_close(after: Tensor, before: Tensor, is_relative: bool) -> Tensor:
    """Which elements keep the bits that 16 lacked before the edit. One that is masked to zero does not."""
    return (after - before).abs() <= before.abs() / 8 if is_relative else after == before
