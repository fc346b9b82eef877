"""Every order of imports and calls, on toy libraries that take no time to import."""

import importlib.machinery
import importlib.util
import itertools
import sys
from importlib import import_module

import pytest
import wrapt

from dsdecouple import DecoupleError
from dsdecouple.activation.switchboard import Switchboard
from dsdecouple.activation.targets import Target

ENGINE = frozenset({"engine"})
BOTH = frozenset({"engine", "lightning"})
TARGETS = (
    Target("engine", "toy_core", "toy_core_patches"),
    Target("lightning", "toy_trainer", "toy_trainer_patches"),
    Target("lightning", "toy_alias", "toy_trainer_patches"),
)
LIBRARY = "def work(): return 0\n"
PATCH_MODULE = """
from dsdecouple.activation.patches import Wrap
from {library} import work

PATCHES = [Wrap("{library}", "work", lambda wrapped, *_: wrapped() + 1)]
events = []

def started(): events.append("started")
def stopping(): events.append("stopping")
"""


@pytest.fixture
def append(tmp_path, monkeypatch):
    """Write the toy modules, and give a function that appends code to one of them."""

    def append(module, code):
        with (tmp_path / f"{module}.py").open("a") as file:
            file.write(code + "\n")

    for library in ("toy_core", "toy_trainer"):
        append(library, LIBRARY)
        append(f"{library}_patches", PATCH_MODULE.format(library=library))
    append("toy_alias", "")
    monkeypatch.syspath_prepend(tmp_path)
    yield append
    for name in [name for name in sys.modules if name.startswith("toy_")]:
        del sys.modules[name]


@pytest.fixture
def board(append, monkeypatch):
    monkeypatch.delenv("DSDECOUPLE", raising=False)
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    return Switchboard(TARGETS)


def times_patched(library):
    return import_module(library).work()


@pytest.mark.parametrize("order", list(itertools.permutations(["enable", "toy_core", "toy_trainer"])))
def test_any_order_patches_each_library_once(board, order):
    for step in order:
        board.enable(BOTH) if step == "enable" else import_module(step)
    board.enable(BOTH)
    import_module("toy_alias")
    assert (times_patched("toy_core"), times_patched("toy_trainer")) == (1, 1)
    assert sorted(board.patch_names()) == ["toy_core.work", "toy_trainer.work"]
    assert sys.modules["toy_trainer_patches"].events == ["started"]


def test_any_library_of_an_opt_in_triggers_it(board):
    board.enable(BOTH)
    import_module("toy_alias")
    assert board.patch_names() == ("toy_trainer.work",)


def test_a_patch_needs_both_its_opt_in_and_its_library(board):
    board.enable(ENGINE)
    assert times_patched("toy_trainer") == 0
    assert "toy_core" not in sys.modules
    assert board.patch_names() == ()


@pytest.mark.parametrize(("outer", "inner"), list(itertools.permutations(["toy_core", "toy_trainer"])))
def test_a_half_imported_library_is_not_touched(board, append, outer, inner):
    append(outer, f"import {inner}\nready = True")
    append(f"{inner}_patches", f"from {outer} import ready")
    board.enable(BOTH)
    assert (times_patched(outer), times_patched(inner)) == (1, 1)


def test_enable_from_inside_a_library_waits_for_its_import_to_end(board, append, monkeypatch):
    monkeypatch.setitem(sys.modules, "toy_board", board)
    append("toy_core", "import toy_board\ntoy_board.enable({'engine'})\nready = True")
    append("toy_core_patches", "from toy_core import ready")
    board.enable(frozenset())
    assert times_patched("toy_core") == 1


def test_the_layer_goes_first_when_a_patch_module_imports_its_library(board, append):
    append("toy_trainer_patches", "import toy_core")
    board.enable(BOTH)
    import_module("toy_trainer")
    assert board.patch_names() == ("toy_core.work", "toy_trainer.work")


def test_a_library_imported_by_a_failing_one_is_patched(board, append):
    append("toy_trainer", "import toy_core\nraise OSError('broken install')")
    board.enable(BOTH)
    with pytest.raises(OSError, match="broken install"):
        import_module("toy_trainer")
    assert board.patch_names() == ("toy_core.work",)


def test_looking_for_a_library_neither_imports_it_nor_uses_up_the_hook(board):
    board.enable(ENGINE)
    spec = importlib.util.find_spec("toy_core")
    assert spec.loader.get_source("toy_core").startswith(LIBRARY)
    assert "toy_core" not in sys.modules
    assert times_patched("toy_core") == 1
    library = sys.modules["toy_core"]
    assert type(library.__loader__) is type(library.__spec__.loader) is importlib.machinery.SourceFileLoader


def test_a_library_that_is_not_installed_stays_missing(board, tmp_path):
    (tmp_path / "toy_core.py").unlink()
    board.enable(ENGINE)
    assert importlib.util.find_spec("toy_core") is None


@pytest.mark.parametrize("position", [0, 1], ids=["theirs first", "ours first"])
def test_another_import_hook_on_the_same_library(board, monkeypatch, position):
    seen = []
    monkeypatch.setattr(wrapt.importer, "_post_import_hooks_init", True)  # This test places the finder.
    wrapt.register_post_import_hook(seen.append, "toy_core")
    board.enable(ENGINE)
    sys.meta_path.insert(position, wrapt.importer.ImportHookFinder())
    assert times_patched("toy_core") == 1
    assert seen == [sys.modules["toy_core"]]


def test_disable_before_the_import_then_enable_after_it(board):
    board.enable(BOTH)
    board.disable()
    assert times_patched("toy_core") == 0
    board.enable(ENGINE)
    assert (times_patched("toy_core"), times_patched("toy_trainer")) == (1, 0)


def test_disable_twice_then_enable(board):
    board.enable(ENGINE)
    assert times_patched("toy_core") == 1
    board.disable()
    board.disable()
    assert (times_patched("toy_core"), board.enabled, board.patch_names()) == (0, set(), ())
    board.enable(ENGINE)
    assert times_patched("toy_core") == 1
    assert sys.modules["toy_core_patches"].events == ["started", "stopping", "started"]


def test_a_refused_disable_removes_nothing(board, append):
    append("toy_core_patches", "def stopping(): raise RuntimeError('mid-window')")
    board.enable(BOTH)
    import_module("toy_core")
    import_module("toy_trainer")
    with pytest.raises(RuntimeError, match="mid-window"):
        board.disable()
    assert (times_patched("toy_core"), times_patched("toy_trainer"), board.enabled) == (1, 1, BOTH)
    assert sys.modules["toy_trainer_patches"].events == ["started", "stopping", "started"]


every_fault = pytest.mark.parametrize(
    "fault",
    [
        "PATCHES.append(Wrap('toy_trainer', 'vanished', print))",
        "from toy_trainer import vanished",
        "from dsdecouple import DecoupleError\ndef started(): raise DecoupleError('vanished')",
    ],
    ids=["patch", "import", "started"],
)


@every_fault
def test_a_failed_enable_changes_nothing(board, append, fault):
    append("toy_trainer_patches", fault)
    import_module("toy_core")
    import_module("toy_trainer")
    with pytest.raises(DecoupleError, match="vanished"):
        board.enable(BOTH)
    assert (times_patched("toy_core"), times_patched("toy_trainer"), board.enabled) == (0, 0, set())


@every_fault
def test_a_failed_patch_fails_every_import(board, append, fault):
    append("toy_trainer_patches", fault)
    board.enable(BOTH)
    for _ in range(2):
        with pytest.raises(DecoupleError, match="vanished"):
            import_module("toy_trainer")
    assert times_patched("toy_core") == 1


def test_a_mended_flag_lets_the_import_through(board, monkeypatch):
    monkeypatch.setenv("DSDECOUPLE", "isolated")
    board.start()
    assert times_patched("toy_trainer") == 0
    with pytest.raises(DecoupleError, match="'isolated' is not valid"):
        import_module("toy_core")
    monkeypatch.setenv("DSDECOUPLE", "lightning")
    assert (times_patched("toy_core"), times_patched("toy_trainer")) == (1, 1)
