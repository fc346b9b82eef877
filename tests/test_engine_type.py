"""What editors, type checkers and `help()` know of the engine's methods."""

import inspect
import pydoc
import re
import subprocess
import sys

import pytest

import dsdecouple
from tests.activation.processes import CHECKOUT, run_python
from tests.harness.parity import make_engine, stock

METHODS = [name for name in vars(dsdecouple.Engine) if not name.startswith("_")]

PROGRAM = """
import torch

import dsdecouple


def train(engine: dsdecouple.Engine, loss: torch.Tensor, head: torch.nn.Module) -> float:
    engine.start_phases()
    engine.backward(loss, inputs=[engine, head])
    norm = engine.clip_grad_norm_(1.0)
    with engine.gathered_grads(head), engine.keep_gathered():
        print(engine.global_steps, engine(loss))
    if engine.accumulation_boundary(force=True) and engine.optimizer_step(step_scheduler=False):
        dsdecouple.engine_of(head).zero_grad(set_to_none=False)
    engine.clip_grad_norm_("1.0")  # wrong
    engine.backward(loss, input=head)  # wrong
    engine.optimizer_step(False)  # wrong
    dsdecouple.engine_of(head).scale_grads_()  # wrong
    engine.get_grad(loss).abs()  # wrong
    return norm.item()
"""
# Of torch's 1,500 modules, only those that define Tensor and Module bear on the program.
SETTINGS = """
[mypy]
[mypy-torch.*,numpy.*]
follow_imports = skip
follow_imports_for_stubs = true
[mypy-torch,torch._C,torch._tensor,torch.nn,torch.nn.modules,torch.nn.modules.module,torch.types]
follow_imports = silent
"""


def test_mypy_rejects_the_wrong_calls_and_no_others(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    # As for an installed package, whose own files mypy does not report on.
    options = ["--strict", "--follow-imports=silent", "--cache-dir=.mypy_cache/user"]
    options.append(f"--config-file={tmp_path / 'mypy.ini'}")
    command = [sys.executable, "-m", "mypy", *options, str(tmp_path / "train.py")]
    result = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=600, check=False)
    rejected = {int(line) for line in re.findall(r"train\.py:(\d+): error", result.stdout)}
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert rejected == wrong, result.stdout + result.stderr


def test_naming_the_type_loads_neither_torch_nor_deepspeed():
    run_python("""
        import sys
        from dsdecouple import Engine

        def train(engine: Engine | None): ...

        assert "max_norm" in Engine.clip_grad_norm_.__doc__ and not isinstance(object(), Engine)
        assert not {"torch", "deepspeed"} & set(sys.modules)
    """)


@pytest.mark.ranks(2)
def test_help_shows_every_argument_of_every_method():
    engine = make_engine("z0")
    assert isinstance(engine, dsdecouple.Engine)
    assert {"backward", "step", "zero_grad", "start_phases", "was_clipped", "unscale_grads_"} < set(METHODS)
    for name in METHODS:
        shown = pydoc.plain(pydoc.render_doc(getattr(engine, name)))
        _self, *arguments = inspect.signature(getattr(dsdecouple.Engine, name)).parameters
        assert list(inspect.signature(getattr(engine, name)).parameters) == arguments
        assert getattr(dsdecouple.Engine, name).__doc__.splitlines()[0] in shown
        for argument in arguments:
            assert re.search(rf"^ +{argument}: \w", shown, re.MULTILINE), f"{name}({argument})"
    assert re.search(r"backward\(.*inputs: ", pydoc.plain(pydoc.render_doc(engine.backward)))
    with stock():
        assert "inputs" not in inspect.signature(engine.backward).parameters


def test_each_function_describes_its_arguments():
    for name in ("backward", "clip_grad_norm_", "clip_grad_value_", "engine_of"):
        function = getattr(dsdecouple, name)
        for argument in inspect.signature(function).parameters:
            assert f" {argument}: " in function.__doc__, f"{name}({argument})"
