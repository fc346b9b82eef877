"""The errors that the layer raises."""

from collections.abc import Sequence


class DecoupleError(RuntimeError):
    """Base of the layer's own errors."""


class UnsupportedError(DecoupleError):
    """The engine uses a feature that the layer cannot drive to PyTorch's result."""


class PhaseOrderError(DecoupleError):
    """The calls came in an order that cannot give PyTorch's result."""


class RankMismatchError(DecoupleError, ValueError):
    """A value that must be the same on every rank differs between them."""


def listing(names: Sequence[str]) -> str:
    """Join names for a message. A long list keeps more of its end, since a backward starts there."""
    return ", ".join(names if len(names) <= 8 else [*names[:2], "...", *names[-6:]])


def cannot_transform() -> UnsupportedError:
    return UnsupportedError(
        "torch.func's transforms, such as jvp and vmap, and forward-mode differentiation cannot run on "
        "weights that ZeRO-3 has partitioned. Use them on a copy.deepcopy() of the model, or use ZeRO-2."
    )


def incomplete_checkpoint(folder: object, faults: list[str]) -> DecoupleError:
    return DecoupleError(
        f"The checkpoint {folder} is incomplete: {'; '.join(faults)}. Nothing has been loaded. "
        "Copy it again, or use an earlier one."
    )
