"""The rules of docs/architecture.md, and what happens when a release lacks a name that the layer uses."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path
from unittest import mock

import deepspeed
import pytest
import torch
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

import dsdecouple
import dsdecouple.backend.checkpoints  # Only the opt-ins load it.
from dsdecouple import requirements
from dsdecouple.overrides import overridden
from tests.harness.parity import make_engine

SOURCE = Path(dsdecouple.__file__).parent
TREES = {path.relative_to(SOURCE): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
LAYERS = [
    "integrations",
    "engine",
    "checkpoints",
    "backprop",
    "state",
    "optimizers",
    "gradients weights",
    "backend",
    "devices",
]


def nodes(kind, *, inside=None, outside=None):
    for path, tree in TREES.items():
        if path.parts[0] != outside and inside in (None, path.parts[0]):
            yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kind))


def is_private(name):
    return (
        name.startswith(("_", "ds_"))
        and name != "_"
        and not name.endswith("_")  # Also a prefix of names.
        and not name.startswith("_dsdecouple")
    )


def private_names(**where):
    """Those that the source reaches for on other objects than `self`."""
    for path, node in nodes(ast.Attribute | ast.keyword | ast.Constant, **where):
        if isinstance(node, ast.Attribute):
            name = None if ast.unparse(node.value) in ("self", "cls") else node.attr
        else:
            name = node.arg if isinstance(node, ast.keyword) else node.value
        if isinstance(name, str) and name.isidentifier() and is_private(name):
            yield path, name


def declared(**where):
    texts = [node.value for _, node in nodes(ast.Assign, **where) if ast.unparse(node.targets[0]) == "uses"]
    for _, call in nodes(ast.Call, **where):
        if ast.unparse(call.func) in ("uses", "require", "require_in_code", "of_engine"):
            texts += call.args
    return {
        word for text in texts if isinstance(text, ast.Constant) for word in re.findall(r"\w+", text.value)
    }


def test_imports_point_one_way():
    depth = {folder: number for number, layer in enumerate(LAYERS) for folder in layer.split()}
    upward = [
        f"{path}: {node.module}"
        for path, node in nodes(ast.ImportFrom)
        for imported in ([f"{node.module}.{alias.name}".split(".") for alias in node.names])
        if imported[0] == "dsdecouple" and depth.get(imported[1], len(LAYERS)) < depth.get(path.parts[0], 0)
    ]
    assert upward == []


def test_only_the_backend_knows_deepspeeds_insides():
    insides = set(filter(is_private, declared(inside="backend"))) - set(dir(torch))
    assert {"_optimizer_step", "ds_id", "_backward_prologue"} < insides
    assert [each for each in private_names(outside="backend") if each[1] in insides] == []
    modules = [(path, node.module) for path, node in nodes(ast.ImportFrom, outside="backend")]
    assert [each for each in modules if each[1].startswith(("deepspeed.runtime", "deepspeed.utils"))] == []


@pytest.mark.parametrize(
    "folder", ["backend", "backprop", "checkpoints", "engine", "gradients", "state", "weights"]
)
def test_each_private_name_is_declared(folder):
    own = {node.name for _, node in nodes(ast.FunctionDef | ast.ClassDef)} | {"_replace"}
    # The layer does without them in older releases.
    optional = {"_destroyed", "_partition_sizes", "_remove_obj_from_tls", "_replicated_kv_reducers"}
    used = {name for _, name in private_names(inside=folder)}
    assert used - declared() - own - optional == set()


def module_name(path):
    return ".".join(("dsdecouple", *path.with_suffix("").parts)).removesuffix(".__init__")


def test_no_file_imports_itself_through_others():
    """Also behind `TYPE_CHECKING`, inside a function, or through `wrapt.lazy_import`."""
    modules, imports = set(map(module_name, TREES)), defaultdict(set)
    for path, node in nodes(ast.Import | ast.ImportFrom | ast.Call):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            names = [name if name in modules else node.module for name in names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        else:
            names = [node.args[0].value] if ast.unparse(node.func) == "wrapt.lazy_import" else []
        imports[module_name(path)].update(modules.intersection(names))
    assert "dsdecouple.state.controller" in imports["dsdecouple.state.registry"]
    graphlib.TopologicalSorter(imports).prepare()  # Its error names the circle.


MUTATORS = {"add", "append", "clear", "difference_update", "discard", "extend", "pop", "remove", "update"}


def writes():
    """Each assignment, deletion, override or change in place, as `(path, owner, attribute)`."""
    for path, node in nodes(ast.Attribute | ast.Subscript | ast.Call):
        target = None
        if isinstance(node, ast.Call):
            if ast.unparse(node.func) in ("overridden", "added"):
                yield from ((path, ast.unparse(node.args[0]), each.arg) for each in node.keywords)
            elif isinstance(node.func, ast.Attribute) and node.func.attr in MUTATORS:
                target = node.func.value
        elif not isinstance(node.ctx, ast.Load):
            target = node.value if isinstance(node, ast.Subscript) else node
        if isinstance(target, ast.Attribute):
            yield path, ast.unparse(target.value), target.attr


def fields():
    """Each attribute that a class declares or gives its instances, as `(path, attribute)`."""
    yield from ((path, name) for path, owner, name in writes() if owner == "self")
    for path, cls in nodes(ast.ClassDef):
        yield from ((path, each.target.id) for each in cls.body if isinstance(each, ast.AnnAssign))


@pytest.mark.parametrize(
    ("home", "holder"),
    [
        ("backend/masters/", "masters"),
        ("backend/reduction/", "reduction|usage"),
        ("backend/buffers/", "gradients|buffer"),
        ("backend/wrapper.py", "store|_wrapper"),
        ("backend/mode.py", "mode"),
        ("state/controller.py", "controller|controller_of\\(.*\\)"),
        ("state/stock_loop.py", "loop"),
    ],
)
def test_each_part_alone_writes_its_state(home, holder):
    """Through any variable. A name that other classes have too counts where it follows the `holder`."""
    own, shared = set(), {"grad", "data", "state"}  # Those of torch.
    for path, name in fields():
        (own if str(path).startswith(home) else shared).add(name)
    foreign = [(path, owner, name) for path, owner, name in writes() if not str(path).startswith(home)]
    assert own
    assert [
        f"{path}: {owner}.{name}"
        for path, owner, name in foreign
        if name in own and (name not in shared or re.search(f"({holder})$", owner))
    ] == []


def test_only_the_controller_advances_the_mode():
    calls = [path for path, call in nodes(ast.Call) if ast.unparse(call.func).endswith("mode.advance")]
    assert set(calls) == {Path("state/controller.py")}


def test_a_backward_keeps_no_state_in_a_module():
    containers = [
        f"{path}: {ast.unparse(node)}"
        for path, tree in TREES.items()
        for node in tree.body
        if path.parts[0] == "backprop" and isinstance(node, ast.Assign | ast.AnnAssign)
        if re.search(r"= (\{\}|\[\]|(set|dict|list|\w*Dictionary|defaultdict)\(\w*\))$", ast.unparse(node))
    ]
    assert containers == []


def without(owner, name):
    """As in a release that has renamed it. mock puts the original back."""
    patch = mock.patch.object(owner, name, None)
    patch.start()
    delattr(owner, name)
    return patch


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("setup", "owner", "name"),
    [
        ("z3-offload", "stage 3", "_grad_scale_for_cpu_adam"),
        ("z3", "stage 3", "_reassign_or_swap_out_partitioned_parameters"),
        ("z2", "stage 2", "get_flat_partition"),
        ("z0", "engine", "_commit_decoupled_checkpoint"),
        ("z0", "torch._C", "_will_engine_execute_node"),
        ("z0", "torch.autograd", "_is_checkpoint_valid"),
    ],
)
def test_a_missing_name_is_named_when_the_engine_is_made(setup, owner, name):
    owner = {
        "stage 2": DeepSpeedZeroOptimizer,
        "stage 3": DeepSpeedZeroOptimizer_Stage3,
        "engine": deepspeed.DeepSpeedEngine,
        "torch._C": torch._C,
        "torch.autograd": torch.autograd,
    }[owner]
    if not hasattr(owner, name):  # A release from before the name needs no such thing.
        assert make_engine(setup).optimizer_step() is False
        return
    patch = without(owner, name)
    try:
        with pytest.raises(dsdecouple.DecoupleError, match=rf"does not have: \S+\.{name}\. Install"):
            make_engine(setup)
    finally:
        patch.stop()


def test_a_name_that_deepspeed_sets_later_has_to_be_in_its_code():
    module = "deepspeed.runtime.zero.parameter_offload"
    requirements.require_in_code(module, "ds_grads_remaining not_yet>=99.0")
    with pytest.raises(dsdecouple.DecoupleError, match=r"does not have: \S+ds_grads_left\. Install"):
        requirements.require_in_code(module, "ds_grads_remaining ds_grads_left")


def test_overriding_a_name_that_is_gone_raises():
    with pytest.raises(dsdecouple.DecoupleError, match=r"Linear\.gone"):
        overridden(torch.nn.Linear(1, 1), gone=None)
