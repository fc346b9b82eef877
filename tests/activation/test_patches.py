import functools
import inspect
import sys
import types

import pytest
import wrapt

from dsdecouple import DecoupleError
from dsdecouple.activation.patches import Add, Wrap, apply_all

LIBRARY = "library_under_patch"


@pytest.fixture
def machine(monkeypatch):
    """A fresh class in an importable module. Its methods return the trail of wrappers that ran."""

    class Base:
        def inherited(self):
            return ["stock"]

    class Machine(Base):
        def step(self):
            return ["stock"]

        @staticmethod
        def helper(word):
            return [word]

    library = types.ModuleType(LIBRARY)
    library.Machine = Machine
    monkeypatch.setitem(sys.modules, LIBRARY, library)
    return Machine


def ours(wrapped, instance, args, kwargs):
    return ["ours", *wrapped(*args, **kwargs)]


def added(self, word="added"):
    """Documented."""
    return [word]


def cover_with_wrapt(owner, name):
    wrapt.wrap_function_wrapper(owner, name, lambda wrapped, _, args, kwargs: ["theirs", *wrapped(*args)])


def cover_with_function(owner, name):
    below = getattr(owner, name)
    setattr(owner, name, lambda self: ["theirs", *below(self)])


def cover_with_functools(owner, name):
    below = getattr(owner, name)
    setattr(owner, name, functools.wraps(below)(lambda self: ["theirs", *below(self)]))


every_cover = pytest.mark.parametrize("cover", [cover_with_wrapt, cover_with_function, cover_with_functools])


@pytest.mark.parametrize(("name", "args"), [("step", ()), ("inherited", ()), ("helper", ("stock",))])
def test_wrap_applies_once_and_leaves_no_trace(machine, name, args):
    before = dict(vars(machine))
    patch = Wrap(LIBRARY, f"Machine.{name}", ours)
    patch.apply()
    patch.apply()
    assert getattr(machine(), name)(*args) == ["ours", "stock"]
    patch.remove()
    patch.remove()
    assert vars(machine).keys() == before.keys()
    assert vars(machine).get(name) is before.get(name)


def test_wrap_keeps_an_earlier_wrapper(machine):
    cover_with_wrapt(machine, "step")
    patch = Wrap(LIBRARY, "Machine.step", ours)
    patch.apply()
    assert machine().step() == ["ours", "theirs", "stock"]
    patch.remove()
    assert machine().step() == ["theirs", "stock"]


@every_cover
def test_wrap_under_a_later_wrapper_goes_quiet_and_comes_back_once(machine, cover):
    patch = Wrap(LIBRARY, "Machine.step", ours)
    patch.apply()
    cover(machine, "step")
    patch.apply()
    for _ in range(3):
        assert sorted(machine().step()) == ["ours", "stock", "theirs"]
        patch.remove()
        assert machine().step() == ["theirs", "stock"]
        patch.apply()


def test_wrap_is_spliced_out_from_under_wrapt(machine):
    stock = vars(machine)["step"]
    patch = Wrap(LIBRARY, "Machine.step", ours)
    patch.apply()
    cover_with_wrapt(machine, "step")
    patch.remove()
    assert vars(machine)["step"].__wrapped__ is stock


def test_revived_wrap_outlasts_the_wrapper_that_pinned_it(machine):
    patch = Wrap(LIBRARY, "Machine.step", ours)
    patch.apply()
    saved = machine.step
    cover_with_functools(machine, "step")
    patch.remove()
    patch.apply()
    machine.step = saved
    assert machine().step() == ["ours", "stock"]


def test_wrap_replaced_by_assignment(machine):
    patch = Wrap(LIBRARY, "Machine.step", ours)
    patch.apply()
    held = machine().step
    machine.step = lambda self: ["theirs"]
    patch.remove()
    assert machine().step() == ["theirs"]
    assert held() == ["stock"]
    patch.apply()
    assert machine().step() == ["ours", "theirs"]


def test_added_method_looks_like_any_other(machine):
    Add(LIBRARY, "Machine.extra", added).apply()
    assert machine().extra(word="given") == ["given"]
    assert machine.extra.__doc__ == "Documented."
    assert list(inspect.signature(machine().extra).parameters) == ["word"]


@pytest.mark.parametrize("value", [added, property(added), None])
def test_add_applies_once_and_leaves_no_trace(machine, value):
    patch = Add(LIBRARY, "Machine.extra", value)
    for _ in range(2):
        patch.apply()
        patch.apply()
        assert vars(machine)["extra"] == value
        machine.extra = machine.extra  # As a tool does that saves an attribute and puts it back.
        patch.remove()
        patch.remove()
        assert not hasattr(machine, "extra")


@pytest.mark.usefixtures("machine")
def test_add_to_the_module_itself():
    Add(LIBRARY, "answer", 42).apply()
    assert sys.modules[LIBRARY].answer == 42


@every_cover
def test_add_under_a_later_wrapper_refuses_calls_until_it_comes_back(machine, cover):
    patch = Add(LIBRARY, "Machine.extra", added)
    patch.apply()
    cover(machine, "extra")
    patch.remove()
    with pytest.raises(DecoupleError, match=r"Machine\.extra is switched off.*enable"):
        machine().extra()
    patch.apply()
    assert machine().extra() == ["theirs", "added"]


def test_a_set_with_misfits_changes_nothing_and_names_each(machine):
    before = dict(vars(machine))
    fitting = [Wrap(LIBRARY, "Machine.step", ours), Add(LIBRARY, "Machine.extra", added)]
    misfits = [
        Wrap(LIBRARY, "Machine.gone", ours),
        Wrap(f"{LIBRARY}_gone", "Machine.step", ours),
        Add(LIBRARY, "Gone.extra", added),
        Add(LIBRARY, "Machine.helper", added),
        Add(LIBRARY, "Machine.inherited", added),
    ]
    with pytest.raises(DecoupleError, match="DSDECOUPLE=0") as raised:
        apply_all([fitting[0], *misfits, fitting[1]])
    assert [patch for patch in fitting + misfits if f"{patch.name}:" in str(raised.value)] == misfits
    assert vars(machine).keys() == before.keys()
    assert vars(machine)["step"] is before["step"]
