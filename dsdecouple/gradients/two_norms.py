"""The 2-norms of many tensors, in one pass over each and accurate at any length."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from dsdecouple.gradients.shards import CPU_CHUNK

# A CPU sums in long runs, and loses digits in fp32. Rows of this length are combined in fp64.
_ROW = 1024
_SHORT = 4 * _ROW


def two_norms(tensors: Sequence[Tensor]) -> list[Tensor]:
    batches: dict[tuple[torch.device, torch.dtype, bool], list[int]] = {}
    for position, tensor in enumerate(tensors):
        by_rows = tensor.is_cpu and tensor.numel() > _SHORT
        batches.setdefault((tensor.device, tensor.dtype, by_rows), []).append(position)
    norms: dict[int, Tensor] = {}
    for (_, dtype, by_rows), positions in batches.items():
        batch, wide = [tensors[position] for position in positions], torch.promote_types(dtype, torch.float32)
        results = _by_rows(batch, wide) if by_rows else torch._foreach_norm(batch, 2, dtype=wide)
        norms.update(zip(positions, results, strict=True))
    return [norms[position] for position in range(len(tensors))]


def _by_rows(tensors: list[Tensor], wide: torch.dtype) -> Sequence[Tensor]:
    """Tensors share a buffer, since a few operations for each would take longer than the sums."""
    buffer = torch.empty(0, dtype=wide, device="cpu")
    row_norms = []
    for parts in _chunks(part for tensor in tensors for part in _in_whole_rows(tensor)):
        is_ready = len(parts) == 1 and parts[0].dtype == wide
        chunk = parts[0] if is_ready else torch.cat(parts, out=buffer.resize_(0))
        row_norms.append(torch.linalg.vector_norm(chunk.view(-1, _ROW), dim=1))
    rows = torch.tensor([-(-tensor.numel() // _ROW) for tensor in tensors], device="cpu")
    return torch.segment_reduce(torch.cat(row_norms).double().square_(), "sum", lengths=rows).sqrt_().unbind()


def _in_whole_rows(tensor: Tensor) -> Sequence[Tensor]:
    flat = tensor if tensor.dim() == 1 else tensor.reshape(-1)
    rest = flat.numel() % _ROW
    if not rest:
        return flat.split(CPU_CHUNK) if flat.numel() > CPU_CHUNK else [flat]
    return [*flat[:-rest].split(CPU_CHUNK), torch.constant_pad_nd(flat[-rest:], (0, _ROW - rest))]


def _chunks(parts: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    chunk: list[Tensor] = []
    room = CPU_CHUNK
    for part in parts:
        if part.numel() > room:
            yield chunk
            chunk, room = [], CPU_CHUNK
        chunk.append(part)
        room -= part.numel()
    yield chunk
