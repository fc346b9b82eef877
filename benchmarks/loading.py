"""The host memory that a rank needs, beyond what it held before, to save or load weights."""

import io
import itertools
import logging
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from deepspeed import get_accelerator
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dsdecouple
from benchmarks import models

HEADER = ["Work", "Model, MB", "Largest tensor, MB", "Peak on the host, MB"]
_DEPTH = 32

Works = Iterator[tuple[str, Callable[[], object]]]


def rows(width: int) -> Iterator[list[str]]:
    """For an fp32 model of 32 layers. It needs Accelerate and Lightning."""
    layer = 4 * width * width
    with shared_folder() as folder:
        works = (_accelerate(width, folder / "accelerate"), *(_fabric(width, z, folder) for z in (2, 3)))
        for name, work in itertools.chain(*works):
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # DeepSpeed's converter.
                peak = torch.tensor(host_peak(work), device=get_accelerator().current_device_name())
            dist.all_reduce(peak, op=dist.ReduceOp.MAX)
            yield [name, *(f"{size / 1e6:.1f}" for size in (_DEPTH * layer, layer, int(peak)))]


def host_peak(work: Callable[[], object]) -> int:
    """The most bytes that the host tensors made by `work` hold at once. A mapped file has none."""
    with watching_host() as peak_of:
        return peak_of(work)


@contextmanager
def watching_host() -> Iterator[Callable[[Callable[[], object]], int]]:
    """As `host_peak`, where all that the block has made counts for as long as it lives."""

    def peak_of(work: Callable[[], object]) -> int:
        tensors.peak = 0
        work()
        return tensors.peak

    with _HostTensors() as tensors, mock.patch.object(torch.UntypedStorage, "from_file", tensors.from_file):
        yield peak_of


class _HostTensors(TorchDispatchMode):
    """torch's profiler would count mapped files, and miss what gloo's threads free."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._files: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def from_file(self, *args: Any, stock: Any = torch.UntypedStorage.from_file) -> torch.UntypedStorage:
        file = stock(*args)
        self._files.add(file)
        return file

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _storages((args, kwargs))
        result = func(*args, **(kwargs or {}))
        for storage in _storages(result) - given:
            if not any(0 <= storage.data_ptr() - file.data_ptr() < file.nbytes() for file in self._files):
                self._live[storage] = storage.nbytes()
                self.peak = max(self.peak, sum(self._live.values()))
        return result


def _storages(values: object) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(values) if torch.is_tensor(leaf) and leaf.is_cpu}


def _accelerate(width: int, folder: Path) -> Works:
    from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs
    from accelerate.state import AcceleratorState

    with _opted_in("accelerate"):
        accelerator = Accelerator(
            deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config_for(3)),
            kwargs_handlers=[InitProcessGroupKwargs(backend=dist.get_backend())],
        )
        accelerator.prepare(models.mlp(width, _DEPTH).requires_grad_(False))
        yield "`save_state()`, a frozen model, ZeRO-3", lambda: accelerator.save_state(folder)
        yield "`load_state()` of that", lambda: accelerator.load_state(folder)
        accelerator.free_memory()
        AcceleratorState._reset_state(reset_partial_state=True)


def _fabric(width: int, stage: int, folder: Path) -> Works:
    """Weights alone load as they do for the Trainer's `validate` and `test`."""
    from lightning.fabric import Fabric, strategies
    from lightning.fabric.plugins.environments import TorchElasticEnvironment

    device = torch.device(get_accelerator().current_device_name())
    devices = [torch.device(device.type, device.index or 0)] * dist.get_world_size()

    class AnyDevice(strategies.DeepSpeedStrategy):
        def setup_environment(self) -> None:
            """The ranks have met already, and stock refuses a CPU."""

    with _opted_in("lightning"):
        cluster = TorchElasticEnvironment()
        strategy = AnyDevice(config=config_for(stage), parallel_devices=devices, cluster_environment=cluster)
        fabric = Fabric(strategy=strategy, accelerator=device.type, precision="32-true")
        fabric.launch()
        half_frozen, raw = models.mlp(width, _DEPTH), folder / "raw.pt"
        half_frozen[:_DEPTH].requires_grad_(False)
        if dist.get_rank() == 0:
            torch.save(half_frozen.state_dict(), raw)
        trained, optimizer = fabric.setup(half_frozen, models.adamw(half_frozen[_DEPTH:].parameters()))
        fabric.save(folder / "one", {"model": trained, "optimizer": optimizer})
        frozen = fabric.setup(models.mlp(width, _DEPTH).requires_grad_(False))
        state = {"model": frozen}
        yield f"`fabric.save()`, a frozen model, ZeRO-{stage}", lambda: fabric.save(folder / "frozen", state)
        yield "`fabric.load()` of a half-frozen model's weights", lambda: fabric.load(folder / "one", state)
        yield "`fabric.load_raw()`", lambda: fabric.load_raw(raw, frozen)
        trained._forward_module.destroy()
        frozen._forward_module.destroy()


def config_for(stage: int) -> dict[str, Any]:
    zero = {"stage": stage, "reduce_bucket_size": 5_000_000}
    return {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "zero_optimization": zero}


@contextmanager
def _opted_in(name: str) -> Iterator[None]:
    """The frameworks write to the environment, and would print into the table."""
    dsdecouple.enable(name)
    logging.disable(logging.WARNING)
    with mock.patch.dict(os.environ), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
    logging.disable(logging.NOTSET)
    dsdecouple.disable()


@contextmanager
def shared_folder() -> Iterator[Path]:
    names = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
    dist.broadcast_object_list(names)
    yield Path(names[0])
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(names[0])
