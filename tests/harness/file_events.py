"""Tells a test of each thing that this process does to the files in a folder."""

import contextlib
import functools
import os
import sys
from unittest import mock

import torch

_listeners = []


@contextlib.contextmanager
def listening(folder, listener):
    """Call `listener(action, path)` before each "read", "list", "write", "move" and "delete"."""

    def notice(action, path):
        # rmtree() deletes by names that are relative to a folder which it has opened.
        if str(path).startswith(str(folder)) or (action == "delete" and not os.path.isabs(path)):  # noqa: PTH117
            listener(action, str(path))

    def save(value, path, stock=torch.save, **options):  # It opens the file in C++.
        notice("write", path)
        stock(value, path, **options)

    _install()
    _listeners.append(notice)
    try:
        with mock.patch.object(torch, "save", save):
            yield
    finally:
        _listeners.remove(notice)


@functools.cache
def _install():
    """An audit hook cannot be removed."""
    actions = {"os.listdir": "list", "os.scandir": "list", "os.rename": "move", "os.remove": "delete"}

    def audit(event, arguments):
        if _listeners and (event == "open" or event in actions):
            action = actions.get(event) or ("write" if arguments[2] & (os.O_WRONLY | os.O_RDWR) else "read")
            for notice in _listeners:
                notice(action, arguments[0])

    sys.addaudithook(audit)
