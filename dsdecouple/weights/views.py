"""Keeps the program's views of whole weights, such as a `state_dict()`, on them when the weights move."""

import gc
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from dsdecouple.backend.params import has_partition, native_data, unwatched
from dsdecouple.requirements import uses

uses("torch", "_C._has_storage")


class _Place(NamedTuple):
    offset: int
    itemsize: int
    param: Tensor


@contextmanager
def following(params: Iterable[Tensor]) -> Iterator[None]:
    """Point the views of these at their new memory after the block. ZeRO-3's aliases follow by themselves."""
    places = defaultdict[StorageWeakRef, list[_Place]](list)
    with unwatched():
        for param in (each for each in params if not has_partition(each) and _has_memory(each)):
            places[_memory_of(param)].append(_Place(int(param.storage_offset()), param.itemsize, param))
    yield
    with unwatched():
        left = {
            memory: sorted(own, key=lambda place: place.offset)
            for memory, own in places.items()
            if not memory.expired() and _memory_of(own[0].param) != memory
        }
        for found in gc.get_objects() if left else ():  # torch keeps no list of a storage's tensors.
            if issubclass(type(found), Tensor) and _has_memory(found) and _memory_of(found) in left:
                _move(found, left[_memory_of(found)])


def _move(view: Tensor, places: list[_Place]) -> None:
    offset, itemsize, param = places[
        bisect_right(places, view.storage_offset(), key=lambda at: at.offset) - 1
    ]
    start = view.storage_offset() - offset
    last = start + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    if view.itemsize == itemsize and start >= 0 and last < param.numel():
        with torch.inference_mode(view.is_inference()):
            moved = native_data.__get__(param).as_strided(
                view.shape, view.stride(), param.storage_offset() + start
            )
            native_data.__set__(view, moved)


def _has_memory(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not is_wrapper and torch._C._has_storage(tensor) and not tensor.is_nested and tensor.numel() > 0


def _memory_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())
