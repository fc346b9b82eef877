"""The flag reaches every rank, with no import in the program."""

import sys
from pathlib import Path

import pytest

from tests.activation.processes import run, run_python
from tests.harness.ranks import free_port

BIN = Path(sys.executable).parent
PROGRAM = """
import os, pathlib, sys

opt_ins = sys.modules["dsdecouple"].status().opt_ins
pathlib.Path("rank" + os.environ["RANK"]).write_text(",".join(opt_ins))
"""
LAUNCHERS = {
    "torchrun": "--nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}",
    "deepspeed": "--hostfile=none --num_gpus=2 --master_addr=127.0.0.1 --master_port={port}",
    "accelerate": "launch --use_deepspeed --num_processes=2 "
    "--main_process_ip=127.0.0.1 --main_process_port={port}",
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_every_rank_has_the_flag(launcher, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    options = LAUNCHERS[launcher].format(port=free_port()).split()
    run(BIN / launcher, *options, "program.py", cwd=tmp_path, DSDECOUPLE="isolate")
    assert {file.name: file.read_text() for file in tmp_path.glob("rank*")} == {
        "rank0": "isolate",
        "rank1": "isolate",
    }


@pytest.mark.parametrize("value", ["isolate", "0"])
def test_the_multi_node_launcher_exports_it(value):
    program = """
        from deepspeed.launcher import runner
        assert runner.EXPORT_ENVS.count("DSDECOUPLE") == 1, runner.EXPORT_ENVS
    """
    run_python(program, DSDECOUPLE=value)
