"""The gathers that ZeRO-3 has under way, in any engine. Importing this does not import DeepSpeed."""

import weakref
from collections.abc import Iterable
from typing import Any

offloads: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The `DeepSpeedZeRoOffload` of every ZeRO-3 engine, by its `id`. Engines can share a module."""


def wait_for_prefetches(params: Iterable[Any], *, but: object = None) -> None:
    """Wait for any prefetch of these parameters, which in flight can be neither gathered nor released."""
    if any(hasattr(param, "ds_status") and param.ds_status.name == "INFLIGHT" for param in params):
        for offload in list(offloads.values()):
            if offload is not but:
                offload.param_coordinator._clean_inflight_param_registry()
