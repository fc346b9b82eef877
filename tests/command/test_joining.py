"""The device that each rank takes, and the backend that joins them."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import deepspeed
import pytest
import torch

from dsdecouple.selfcheck import joining
from dsdecouple.selfcheck.report import RankError
from tests.activation.processes import CHECKOUT, STARTUP
from tests.command.test_launchers import OPEN_MPI, SBATCH
from tests.harness.ranks import free_port


def expected_of_two_ranks():
    """The device and the backend on this machine."""
    accelerator = deepspeed.get_accelerator()
    is_shared = accelerator.device_name() != "cpu" and accelerator.device_count() == 1
    return accelerator.device_name(), "gloo" if is_shared else accelerator.communication_backend_name()


def test_the_processes_of_mpirun_are_one_job():
    shared = os.environ | SBATCH | dict.fromkeys(OPEN_MPI, "2") | {"MASTER_PORT": str(free_port())}
    shared["PYTHONPATH"] = os.pathsep.join([str(CHECKOUT), STARTUP])
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    shared["OMP_NUM_THREADS"] = "1"
    shared["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "1"  # As in NVIDIA's containers.

    def start(rank):
        own = {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_LOCAL_RANK": rank}
        command = [sys.executable, "-m", "dsdecouple", "check", "--json"]
        return subprocess.run(
            command, env=shared | own, capture_output=True, text=True, timeout=120, check=False
        )

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(start, "01")
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, ""), (first, second)
    checked = json.loads(first.stdout)
    assert (checked["ranks"], checked["device"], checked["backend"]) == (2, *expected_of_two_ranks())
    notes, on_cpu = " ".join(checked["notes"]), checked["device"] == "cpu"
    assert ("No GPU is in use" in notes, checked["device_name"] is None) == (on_cpu, on_cpu)
    assert ("2 ranks share 1 GPU" in notes) == (checked["backend"] == "gloo" and not on_cpu)


@pytest.mark.parametrize(
    ("visible", "indices", "backend"),
    [
        (["ab", "ab"], [0, 1], "nccl"),
        (["a", "b"], [0, 0], "nccl"),
        (["a", "a"], [0, 0], "gloo"),
        (["ab", "ab", "ab"], [0, 1, 0], "gloo"),
    ],
    ids=["all are visible", "one for each task", "one for all", "too few"],
)
def test_ranks_share_gpus_only_where_they_must(visible, indices, backend, monkeypatch):
    places = []
    for rank, (uuids, index) in enumerate(zip(visible, indices, strict=True)):
        gpus = [SimpleNamespace(uuid=uuid) for uuid in uuids]
        accelerator = mock.Mock(device_name=lambda: "cuda", device_count=gpus.__len__)
        monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        places.append(["cuda", joining._take_gpu(accelerator)])
        accelerator.set_device.assert_called_once_with(index)
        assert os.environ["LOCAL_RANK"] == str(index)
    chosen, notes = joining.choose_backend(places, "nccl")
    assert (chosen, "nccl is not checked" in "".join(notes)) == (backend, backend == "gloo")


def test_no_rank_falls_back_to_the_cpu(monkeypatch, tmp_path):
    with pytest.raises(RankError, match="Rank 0 is on cuda, but rank 1 on cpu"):
        joining.choose_backend([["cuda", "a"], ["cpu", "b"]], "nccl")
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(joining, "_DRIVER", tmp_path)
    monkeypatch.setattr(joining.lifetime, "prepare_cpu", prepare := mock.Mock())
    with pytest.raises(RankError, match="finds no GPU"):
        joining._take_cpu()
    os.environ["DS_ACCELERATOR"] = "cpu"
    joining._take_cpu()
    prepare.assert_called_once()


def test_a_rank_that_never_comes_is_an_error(monkeypatch):
    port = free_port()
    job = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    monkeypatch.setattr(os, "environ", os.environ | job)
    monkeypatch.setattr(joining, "TIMEOUT", timedelta(seconds=0.2))
    for name in ("_take_cpu", "_take_gpu"):
        monkeypatch.setattr(joining, name, lambda *_: "")
    with pytest.raises(
        RankError, match=rf"Rank 0 of 2 cannot meet the others at 127\.0\.0\.1:{port}\. Start"
    ):
        joining.join_ranks()
