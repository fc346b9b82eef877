"""Pools of ranks that stay alive across tests. A hang fails with every rank's stack."""

import contextlib
import faulthandler
import functools
import gc
import importlib
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from types import SimpleNamespace

import ephemeral_port_reserve
import pytest
import torch

from tests.harness import cores, simulated

TIMEOUT = 120
GRACE = 2  # For the other ranks, once one has failed and they may be waiting for it.


class Pools:
    def __init__(self):
        self._pools = {}

    def run(self, world, function, arguments, timeout=TIMEOUT, simulate=False):
        key = world, simulate or simulated.is_installed()
        if key not in self._pools:
            self._pools[key] = _Pool(*key)
        try:
            failures = self._pools[key].run(function, arguments, timeout)
        except BaseException:
            self._pools.pop(key).close()
            raise
        if failures:
            self._pools.pop(key).close()  # Its ranks may be halfway through a collective.
            pytest.fail("\n".join(failures), pytrace=False)

    def run_until_killed(self, world, function, arguments):
        """Whether a rank has died of SIGKILL in this call. Any other failure fails the test."""
        key = world, simulated.is_installed()
        pool = self._pools[key] = self._pools.get(key) or _Pool(*key)
        try:
            self.run(world, function, arguments)
        except pytest.fail.Exception:
            if not pool.has_lost_a_rank:
                raise
        return pool.has_lost_a_rank

    def close(self):
        while self._pools:
            self._pools.popitem()[1].close()


class _Pool:
    def __init__(self, world, simulate):
        context = _simulating_context() if simulate and not simulated.is_installed() else _context()
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes, self.has_lost_a_rank = [], [], False
        port = free_port()
        for rank in range(world):
            ours, theirs = context.Pipe()
            arguments = (rank, world, port, theirs, self._log(rank), simulate)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, arguments, timeout):
        for pipe in self._pipes:
            pipe.send((function, arguments))
        waiting, failures = dict(zip(self._pipes, range(len(self._pipes)), strict=True)), []
        deadline = time.monotonic() + timeout
        while waiting and (ready := wait(list(waiting), max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    failure = pipe.recv()
                except EOFError:
                    self._processes[rank].join(GRACE)
                    self.has_lost_a_rank |= self._processes[rank].exitcode == -signal.SIGKILL
                    failure = f"died:\n{self._output(rank)}"
                if failure:
                    failures.append(f"--- rank {rank} {failure}")
                    deadline = min(deadline, time.monotonic() + GRACE)
        for rank in waiting.values():
            os.kill(self._processes[rank].pid, signal.SIGUSR1)
            time.sleep(0.2)
            failures.append(f"--- rank {rank} hangs:\n{self._output(rank)}")
        return failures

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def _log(self, rank):
        return Path(self._folder.name) / f"rank{rank}.log"

    def _output(self, rank):
        return self._log(rank).read_text()[-6000:]


def free_port():
    """The system gives it to no one else for a minute, so another worker cannot take it first."""
    return ephemeral_port_reserve.reserve()


@contextlib.contextmanager
def importing():
    """Imports make millions of objects that stay, and which the collector would go through many times."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@functools.cache
def _context():
    """Ranks are forks of a process that has done once what would take each of them seconds."""
    if torch.accelerator.is_available() and not simulated.is_installed():
        # Not of this one, which may have used the GPU. They then lack pytest's assertion messages.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Asking for a GPU does not count as using it.
        multiprocessing.set_forkserver_preload(["torch._dynamo", "deepspeed", "lightning", __name__])
        return multiprocessing.get_context("forkserver")
    with importing(), contextlib.suppress(ImportError):  # A ZeRO engine imports it, and torch's compiler.
        importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    importlib.import_module("deepspeed").ops.__compatible_ops__.keys()  # The first read probes each op.
    return multiprocessing.get_context("fork")


def _simulating_context():
    """In this process DeepSpeed has already chosen another accelerator."""
    simulated.build.library()  # Here, a compiler's error reaches the test.
    if torch.accelerator.is_available():
        return multiprocessing.get_context("spawn")  # The one fork server is the GPU's.
    multiprocessing.set_forkserver_preload(["tests.harness.simulated.preload", __name__])
    return multiprocessing.get_context("forkserver")


def _serve(rank, world, port, pipe, log, simulate):
    output = log.open("a", buffering=1)
    sys.stdout = sys.stderr = output
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    faulthandler.enable(output)
    faulthandler.register(signal.SIGUSR1, output)
    if simulate:
        simulated.install()
        simulated.take_device(rank)
    _join(rank, world, port)
    while True:
        gc.freeze()  # The collection after the test need not look at all this.
        function, arguments = pipe.recv()
        output.truncate(0)
        try:
            with simulated.refusing_races() if simulate else contextlib.nullcontext():
                function(**arguments)
            _tidy_up()
        except BaseException:
            pipe.send(f"failed:\n{traceback.format_exc()}")
        else:
            pipe.send(None)


def _join(rank, world, port):
    os.environ.update(
        USE_HUB_KERNELS="0",  # transformers would fetch kernels for the device, and knows no simulated one.
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(world),
        LOCAL_WORLD_SIZE=str(world),
        LOCAL_SIZE=str(world),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    torch.set_num_threads(1)
    if not torch.accelerator.is_available() or simulated.is_installed():
        cores.take_one(rank)
    import deepspeed

    from dsdecouple.backend import lifetime
    from dsdecouple.requirements import is_before

    accelerator = deepspeed.get_accelerator()
    if accelerator.device_name() in ("cpu", simulated.NAME):
        lifetime.prepare_cpu()
        deepspeed.utils.nvtx.enable_nvtx = False  # A CPU has no profiler ranges to mark.
        type(accelerator).get_rss = lambda _self: 1  # Only logged, and read from /proc at each step.
    else:
        if accelerator.device_count() < world:
            lifetime.share_devices()
            os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"  # Its DDP would go by the local rank too.
        accelerator.set_device(rank)
        torch.backends.cudnn.allow_tf32 = False  # The tolerances are fp32's.
    deepspeed.utils.logger.setLevel(logging.ERROR)
    deepspeed.DeepSpeedConfig.print = lambda *_: None  # It formats every setting for that silent logger.
    # Garbage is collected after each test, and need not be for each ZeRO-3 engine and in between too.
    deepspeed.runtime.zero.utils.gc = SimpleNamespace(collect=lambda: 0)
    gc.set_threshold(200_000)
    deepspeed.init_distributed("gloo" if accelerator.device_name() == "cpu" else None)
    if is_before("0.19.8"):
        _await_stocks_gathers(deepspeed.comm)


def _await_stocks_gathers(comm):
    """Stock waits only for the last of several, so the result that tests compare with would vary by run."""
    from dsdecouple import activation

    gather = comm.all_gather_into_tensor

    def awaited(*args, **kwargs):
        handle = gather(*args, **kwargs)
        if handle is not None and not activation.is_enabled("engine"):  # The layer has to wait by itself.
            handle.wait()
        return handle

    comm.all_gather_into_tensor = awaited


def _tidy_up():
    from deepspeed.runtime import torch_autocast

    import dsdecouple
    from dsdecouple import activation
    from dsdecouple.state import registry

    # DeepSpeed 0.19 keeps one engine's autocast settings for all later ones.
    vars(torch_autocast).update(TORCH_AUTOCAST_INITIALIZED=False, TORCH_AUTOCAST_DTYPE=None)
    # zero.Init leaves its own, under which DDP finds gradients of zeros for layers that were not used.
    torch.nn.functional.linear = torch._C._nn.linear
    for controller in registry.controllers():
        controller.engine.destroy()
    if not activation.is_enabled("engine") or any(map(activation.is_enabled, activation.flag.OPT_INS)):
        dsdecouple.disable()
        dsdecouple.enable("engine")
    gc.collect()
