"""A disk that fills up in the middle of a save."""

from pathlib import Path
from unittest import mock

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
