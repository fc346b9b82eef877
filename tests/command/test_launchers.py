"""What the launchers' variables say about a job."""

import os
import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import deepspeed
import pytest

from dsdecouple.selfcheck import launchers
from dsdecouple.selfcheck.report import RankError


def variables(text):
    return dict(each.split("=") for each in text.split())


SBATCH = variables(
    "SLURM_JOB_ID=77 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODELIST=a,gpu[08-11]"
)
SRUN = SBATCH | variables(
    "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3 SLURM_LOCALID=1 "
    "SLURM_STEP_NODELIST=gpu[09,11] SLURM_TASK_PID=1"
)
OPEN_MPI = variables(
    "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=3"
)
MPICH = variables("PMI_RANK=5 PMI_SIZE=6 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=3")
TORCHRUN = variables("RANK=9 WORLD_SIZE=16 LOCAL_RANK=1 MASTER_ADDR=head MASTER_PORT=1234")
HEAD = {"MASTER_ADDR": "head"}
ALONE = ("0", "1", "0", "127.0.0.1")


def exported(monkeypatch, given):
    monkeypatch.setattr(os, "environ", dict(given))
    launchers.export_job()
    return os.environ


def place(monkeypatch, given):
    found = exported(monkeypatch, given)
    return found["RANK"], found["WORLD_SIZE"], found["LOCAL_RANK"], found["MASTER_ADDR"]


JOBS = {
    "no launcher": ({}, ALONE),
    "sbatch": (SBATCH | HEAD | {"WORLD_SIZE": "8"}, ALONE),
    "salloc": (SRUN | {"SLURM_STEP_ID": "4294967290", "SLURM_PROCID": "0"}, ALONE),
    "srun": (SRUN, ("3", "4", "1", "gpu09")),
    "srun on one node": (SRUN | {"SLURM_STEP_NODELIST": "gpu09"}, ("3", "4", "1", "127.0.0.1")),
    "srun on racks": (SRUN | {"SLURM_STEP_NODELIST": "r[2-3]n[07-09],x"}, ("3", "4", "1", "r2n07")),
    "srun with an address": (SRUN | HEAD, ("3", "4", "1", "head")),
    "srun with PMI": (SRUN | variables("PMI_RANK=3 PMI_SIZE=4"), ("3", "4", "1", "gpu09")),
    "srun from a terminal's step": (SRUN | {"SLURM_PTY_PORT": "1"}, ("3", "4", "1", "gpu09")),
    "Open MPI": (OPEN_MPI | HEAD, ("5", "6", "2", "head")),
    "Open MPI on one node": (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "6"}, ("5", "6", "2", "127.0.0.1")),
    "Open MPI in Slurm": (SRUN | OPEN_MPI | HEAD, ("5", "6", "2", "head")),
    "MPICH on one node": (MPICH | {"MPI_LOCALNRANKS": "6"}, ("5", "6", "2", "127.0.0.1")),
    "MPICH in Slurm": (SRUN | MPICH | HEAD, ("5", "6", "2", "head")),
    "PMI alone": (variables("PMI_RANK=5 PMI_SIZE=6") | HEAD, ("5", "6", "5", "head")),
    "torchrun in srun": (SRUN | TORCHRUN, ("9", "16", "1", "head")),
    "torchrun in mpirun": (OPEN_MPI | TORCHRUN, ("9", "16", "1", "head")),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_rank_finds_its_place(job, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: False)
    given, expected = JOBS[job]
    assert place(monkeypatch, given) == expected


def test_a_shell_under_srun_is_no_job(monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    shell = SRUN | variables("SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_PTY_PORT=1 PMI_RANK=0 PMI_SIZE=4")
    assert place(monkeypatch, shell) == ALONE
    assert place(monkeypatch, shell | {"SLURM_TASK_PID": str(os.getpid())}) == ("0", "4", "0", "gpu09")


def test_a_job_has_a_port_of_its_own(monkeypatch):
    changes = [
        {},
        {"SLURM_PROCID": "0"},
        {"SLURM_STEP_ID": "1"},
        {"SLURM_JOB_ID": "78"},
        {"MASTER_PORT": "7"},
    ]
    first, same_job, *others = (exported(monkeypatch, SRUN | each)["MASTER_PORT"] for each in changes)
    assert (same_job, len({first, *others}), others[-1]) == (first, 4, "7")


REFUSED = {
    "Set MASTER_ADDR .* or install mpi4py": SRUN | OPEN_MPI,
    "WORLD_SIZE is 1, but srun has started 4": SRUN | variables("RANK=0 WORLD_SIZE=1"),
    "PMIX_RANK is set, but": {"PMIX_RANK": "0"},
    "PMI_RANK is set, but": SRUN | variables("SLURM_STEP_ID=4294967290 PMI_RANK=1 PMI_SIZE=2"),
    "PALS_RANKID is set, but": SRUN | variables("SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 PALS_RANKID=1"),
    "^RANK is set, but": {"RANK": "0"},
    "MASTER_ADDR is not": variables("RANK=1 WORLD_SIZE=2"),
    "MASTER_PORT must be a number": SRUN | {"MASTER_PORT": "http"},
    "RANK is 16, but WORLD_SIZE is 16": TORCHRUN | {"RANK": "16"},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_ranks_that_cannot_be_joined_are_refused(cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(RankError, match=cause):
        exported(monkeypatch, REFUSED[cause])


def test_mpi4py_finds_the_first_node(monkeypatch):
    found = HEAD | {"WORLD_SIZE": "6"}
    monkeypatch.setitem(sys.modules, "mpi4py", SimpleNamespace(__spec__=ModuleSpec("mpi4py", None)))
    monkeypatch.setattr(deepspeed.comm, "mpi_discovery", lambda **_: os.environ.update(found))
    assert place(monkeypatch, MPICH) == ("5", "6", "2", "head")
    found["WORLD_SIZE"] = "1"  # As each rank is told by an mpi4py that was built for another MPI.
    with pytest.raises(RankError, match="mpi4py sees 1 of the 6 ranks"):
        place(monkeypatch, MPICH)


def test_the_first_rank_of_each_node_speaks(monkeypatch):
    speaks = []
    for given in [{}, SBATCH, SRUN, SBATCH | OPEN_MPI, SRUN | MPICH | {"MPI_LOCALRANKID": "0"}, TORCHRUN]:
        monkeypatch.setattr(os, "environ", given)
        speaks.append(launchers.is_first_on_node())
    assert speaks == [True, True, False, False, True, False]


def test_a_refusal_is_one_line():
    command = [sys.executable, "-m", "dsdecouple", "check"]
    given = os.environ | SRUN | variables("RANK=0 WORLD_SIZE=1")
    result = subprocess.run(command, env=given, capture_output=True, text=True, timeout=60, check=False)
    [line] = result.stderr.splitlines()
    assert (result.returncode, "Unset RANK" in line, result.stdout) == (2, True, "")
