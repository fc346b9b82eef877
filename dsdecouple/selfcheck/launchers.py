"""Puts what srun or mpirun says about a job into the variables that torch and DeepSpeed read."""

import importlib.util
import os
import re
import zlib
from typing import NamedTuple

from dsdecouple.selfcheck.report import RankError


class _Launcher(NamedTuple):
    """The names of the environment variables that a launcher sets."""

    name: str
    rank: str
    ranks: str
    local_rank: str
    local_ranks: str = ""
    job: tuple[str, ...] = ()


_TORCH = _Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK")
_OPEN_MPI = _Launcher(
    "mpirun",
    "OMPI_COMM_WORLD_RANK",
    "OMPI_COMM_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    ("PMIX_NAMESPACE",),
)
_HYDRA = _Launcher("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
# SLURM_NTASKS would not do: a batch script has it too.
_SLURM = _Launcher(
    "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", job=("SLURM_JOB_ID", "SLURM_STEP_ID")
)
_PMI = _Launcher("mpirun", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")
_OTHER_RANKS = ("RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID")
_SALLOC_STEP = str(0xFFFFFFFA)
_LOOPBACK = "127.0.0.1"
_PORTS = range(15000, 25000)  # Clear of the 29500 that a training job may hold, and of the ephemeral ports.


def is_first_on_node() -> bool:
    launchers = _launchers()
    return not launchers or os.environ.get(launchers[0].local_rank, "0") == "0"


def export_job() -> None:
    """Set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT."""
    launchers = _launchers()
    if not launchers or _number(launchers[0].ranks) == 1:
        _make_sure_alone(is_task=bool(launchers) or _in_slurm_shell())
    if not launchers:
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", MASTER_ADDR=_LOOPBACK, MASTER_PORT="0")
        return
    launcher = launchers[0]
    rank, ranks = _number(launcher.rank), _number(launcher.ranks)
    if rank >= ranks:
        raise RankError(f"{launcher.rank} is {rank}, but {launcher.ranks} is {ranks}. Ranks count from 0.")
    if launcher is _TORCH and launchers[1:] and (started := _number(launchers[1].ranks)) > ranks:
        raise RankError(
            f"WORLD_SIZE is {ranks}, but {launchers[1].name} has started {started} processes, which would "
            "not be one job. Unset RANK and WORLD_SIZE, or start one torchrun a node, with --nnodes."
        )
    local_rank = _number(launcher.local_rank, rank)
    job = " ".join(os.environ.get(name, "") for name in launcher.job)
    port = _number("MASTER_PORT", _PORTS[zlib.crc32(job.encode()) % len(_PORTS)])
    address = os.environ.get("MASTER_ADDR") or _first_node(launcher, ranks)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK=str(local_rank))
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))


def _launchers() -> list[_Launcher]:
    """The launchers that have started this process, innermost first.

    torchrun may run under the others, and mpirun's daemons under srun.
    """
    launchers = [_TORCH, _OPEN_MPI]
    if _HYDRA.local_rank in os.environ:  # srun sets PMI_RANK too.
        launchers.append(_HYDRA)
    if not _in_slurm_shell():
        launchers += [_SLURM, _PMI]
    return [each for each in launchers if os.environ.get(each.rank) and os.environ.get(each.ranks)]


def _in_slurm_shell() -> bool:
    """Whether this process was started from the shell of salloc or `srun --pty`.

    That shell is a task of a step, but no other task runs what is typed there.
    """
    is_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    has_terminal = "SLURM_PTY_PORT" in os.environ and any(map(os.isatty, (0, 2)))
    return os.environ.get("SLURM_STEP_ID") == _SALLOC_STEP or (has_terminal and not is_task)


def _make_sure_alone(*, is_task: bool) -> None:
    """Raise if a launcher that is not known here has given this process a rank.

    The one task of a known launcher may be told that it is rank 0.
    """
    for name in _OTHER_RANKS:
        if (rank := os.environ.get(name)) and not (is_task and rank == "0"):
            raise RankError(
                f"{name} is set, but the other ranks cannot be found. Set RANK, WORLD_SIZE, LOCAL_RANK, "
                f"MASTER_ADDR and MASTER_PORT for each rank, or unset {name} to check on one."
            )


def _first_node(launcher: _Launcher, ranks: int) -> str:
    if ranks == _number(launcher.local_ranks, 1):
        return _LOOPBACK
    if launcher is _SLURM and (nodes := os.environ.get("SLURM_STEP_NODELIST")):
        first = re.sub(r"\[(\d+).*?\]", r"\1", nodes).partition(",")[0]  # gpu[09-11,14],big
        return _LOOPBACK if first == nodes else first
    if launcher.name != "mpirun":
        raise RankError(f"{launcher.rank} is set, but MASTER_ADDR is not. Set it to the host of rank 0.")
    remedy = "Set MASTER_ADDR to the host of rank 0 (mpirun -x or -genv), or install mpi4py for this MPI."
    if importlib.util.find_spec("mpi4py") is None:
        raise RankError(f"mpirun does not tell its {ranks} ranks where to meet. {remedy}")
    import deepspeed

    try:
        deepspeed.comm.mpi_discovery(verbose=False)
    except Exception as error:
        raise RankError(f"mpi4py cannot find the other ranks: {error}. {remedy}") from error
    if (seen := _number("WORLD_SIZE")) != ranks:
        raise RankError(f"mpi4py sees {seen} of the {ranks} ranks. {remedy}")
    return os.environ["MASTER_ADDR"]


def _number(name: str, default: int = 0) -> int:
    text = os.environ.get(name) or str(default)
    if not text.strip().isdecimal():
        raise RankError(f"{name} must be a number of 0 or more, not {text!r}.")
    return int(text)
