"""Releases of the patched libraries that are too old, newer than tested, or lack a part."""

import re
import sys
import types
import warnings

import pytest
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

import dsdecouple
from dsdecouple.activation import releases
from tests.activation.processes import CHECKOUT
from tests.harness.parity import make_engine


@pytest.mark.parametrize("package", releases.SUPPORTED)
def test_each_library(package, monkeypatch):
    def check(version):
        monkeypatch.setitem(sys.modules, package, types.SimpleNamespace(__version__=version))
        releases.check(f"{package}.some_module")

    oldest, newest = releases.SUPPORTED[package]
    monkeypatch.setattr(releases, "_warned", set())
    with pytest.raises(dsdecouple.DecoupleError, match=f"{oldest} to {newest}, but 0.9.10 is installed"):
        check("0.9.10")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for version in (oldest, f"{newest}+fork", f"{newest}.post0", "99.0.0", "99.0.0"):
            check(version)
    assert ["99.0.0" in str(warning.message) for warning in caught] == [True]


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("package", "version", "oldest"), [("deepspeed", "0.19.5", "0.19.6"), ("torch", "2.9.1+cu128", "2.10.0")]
)
def test_an_old_release_is_not_patched(package, version, oldest):
    dsdecouple.disable()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(f"{package}.__version__", version)
        with pytest.raises(dsdecouple.DecoupleError, match=re.escape(f"supports {package} {oldest} to")):
            dsdecouple.enable("engine")
    assert dsdecouple.status().patches == ()


@pytest.mark.ranks(1)
def test_a_private_part_that_is_gone_is_named():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(DeepSpeedZeroOptimizer, "get_flat_partition")
        with pytest.raises(dsdecouple.DecoupleError, match="get_flat_partition"):
            make_engine("z2")


def test_the_oldest_releases_are_those_that_are_tested_and_required():
    pins = dict(
        re.findall(r"^([\w-]+)==(\S+)", (CHECKOUT / "constraints-oldest.txt").read_text(), re.MULTILINE)
    )
    bounds = dict(re.findall(r"^ +([\w-]+)>=(\S+)", (CHECKOUT / "setup.cfg").read_text(), re.MULTILINE))
    for package in ("deepspeed", "accelerate", "lightning", "pytorch-lightning"):
        assert pins[package] == bounds[package] == releases.SUPPORTED[package.replace("-", "_")].oldest
    assert bounds["torch"] == releases.SUPPORTED["torch"].oldest
