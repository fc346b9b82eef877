"""A disk that fills up in the middle of a save."""

import contextlib
import itertools
import resource
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from dsdecouple import DecoupleError


def cut_short(path):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[: len(content) // 2])


def fails_at(save, rank, number):
    """Call `save()` with this rank's `number`-th `torch.save` failing. False if there are not so many."""
    paths = []

    def write(value, path, stock=torch.save, **options):
        stock(value, path, **options)
        paths.append(path)
        if (dist.get_rank(), len(paths)) == (rank, number):
            cut_short(path)
            raise OSError(28, "No space left on device")

    try:
        with mock.patch.object(torch, "save", write):
            save()
    except (OSError, DecoupleError) as error:
        assert "No space left" in str(error)  # noqa: PT017
        return True
    return False


@contextlib.contextmanager
def full_on_rank_0():
    """No file can grow past a few bytes there, whoever writes it. Python ignores the signal for that."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises((OSError, RuntimeError), match=r"too large|iostream|unexpected pos|write failed"):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    dist.barrier()
    found = {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
    dist.barrier()
    return found


def fail_each_write(save, folder):
    """Rank 0's writes, and then rank 1's. The folder stays as it is, byte for byte."""
    before, failures = contents(folder), 0
    for rank in (0, 1):
        for number in itertools.count(1):
            if not fails_at(lambda: save(folder.with_name("trial")), rank, number):
                break
            assert fails_at(lambda: save(folder), rank, number)
            assert contents(folder) == before
            failures += 1
    with full_on_rank_0():
        save(folder)
    assert contents(folder) == before
    return failures
