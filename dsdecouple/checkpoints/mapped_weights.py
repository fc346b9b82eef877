"""Keeps a model's weights in mapped files while they are saved or loaded.

The system shares such pages between ranks and can drop them, so a rank holds one tensor at a time.
"""

import io
import mmap
import os
import tempfile
import zipfile
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import wrapt
from torch import Tensor, nn

from dsdecouple.backend import checkpoint_files as files
from dsdecouple.backend.params import read_full
from dsdecouple.checkpoints import ranks


@contextmanager
def loading(module: nn.Module, keys: Collection[str | None], pattern: str = "*") -> Iterator[None]:
    """Have `torch.load` map the state dicts under these keys of a file. None stands for the whole file."""

    def load(stock: Any, _instance: None, args: Any, kwargs: Any) -> Any:
        path = _local_path(args[0]) if args else None
        if path is None or not path.match(pattern) or not zipfile.is_zipfile(path):
            return stock(*args, **kwargs)
        return files.copied(stock(path, *args[1:], **{**kwargs, "mmap": True}), but=keys)

    with wrapt.scoped_function_wrapper(torch, "load", load), keeping_no_file(module):
        yield


@contextmanager
def keeping_no_file(module: nn.Module) -> Iterator[None]:
    """Copy any host buffer that a load inside has replaced, so that it maps no file.

    A module may take a loaded tensor for its buffer, and a later save may overwrite that tensor's file.
    """
    before = {buffer: buffer.data_ptr() for buffer in _on_host(module.buffers())}
    yield
    for buffer in _on_host(module.buffers()):
        if before.get(buffer) != buffer.data_ptr():
            buffer.data = buffer.data.clone()


def gathered(tensors: Mapping[str, Tensor], folder: Path, *, keep: bool) -> dict[str, Tensor]:
    """Gather whole copies of tensors into a nameless mapped file in `folder`.

    All ranks call this, and those that `keep` get them.
    """
    wholes = ((name, read_full(tensor, keep=keep)) for name, tensor in tensors.items())
    kept: dict[str, Tensor] = {}

    def work() -> None:
        try:
            if keep:
                kept.update(_through_file(wholes, folder))
        finally:
            deque(wholes, maxlen=0)  # The other ranks go on gathering, also after a failed write.

    if tensors:
        ranks.gathered("Gathering the weights", work)
    return kept


def _through_file(tensors: Iterable[tuple[str, Any]], folder: Path) -> dict[str, Tensor]:
    found, places = {}, {}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        for name, tensor in tensors:
            if _is_plain(tensor) and tensor.numel():
                places[name] = file.tell(), tensor.dtype, tensor.shape
                file.write(tensor.contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy())
            else:
                found[name] = tensor
            del tensor  # Before the next one is gathered.
        file.flush()
        content = mmap.mmap(file.fileno(), 0) if places else None
    for name, (offset, dtype, shape) in places.items():
        found[name] = torch.frombuffer(content, dtype=dtype, count=shape.numel(), offset=offset).view(shape)
    return found


def _local_path(source: Any) -> Path | None:
    """The path behind `torch.load`'s argument, or None.

    Lightning passes an open file, and torch maps only what it is given by name.
    """
    file = getattr(source, "f", source)  # Inside fsspec's.
    if isinstance(file, io.BufferedReader) and file.tell() == 0:
        source = file.name
    return Path(source) if isinstance(source, str | os.PathLike) else None


def _on_host(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    return (tensor for tensor in tensors if tensor.is_cpu and _is_plain(tensor))


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_quantized
