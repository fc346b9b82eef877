"""Installs the package as users do, and checks that the flag then needs no import."""

import shutil
import site
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.activation.processes import CHECKOUT, run

PACKAGING_FILES = (
    "LICENSE",
    "MANIFEST.in",
    "README.md",
    "dsdecouple.pth",
    "pyproject.toml",
    "setup.cfg",
    "setup.py",
)
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")


class Environment:
    """An empty virtual environment that borrows this one's packages, but not its start-up files."""

    def __init__(self, root):
        venv.create(root, symlinks=True)
        self.root = root
        self.site_packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": root}))
        # Sorted last: our start-up file then runs before wrapt can be found, as after `pip install --user`.
        (self.site_packages / "zz_borrowed.pth").write_text("\n".join(site.getsitepackages()))

    def python(self, *arguments, **variables):
        return run(self.root / "bin" / "python", *arguments, cwd=self.root, **variables)

    def install(self, *arguments):
        self.python("-m", "pip", "install", "--ignore-installed", *OFFLINE, *arguments)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture
def source(tmp_path):
    """A copy of what gets packaged, since building writes into it."""
    copy = tmp_path / "source"
    shutil.copytree(CHECKOUT / "dsdecouple", copy / "dsdecouple", ignore=shutil.ignore_patterns("*.pyc"))
    for name in PACKAGING_FILES:
        if (CHECKOUT / name).exists():
            shutil.copy(CHECKOUT / name, copy)
    return copy


def assert_flag_loads_the_package(environment, location):
    report = "import sys; loaded = sys.modules['dsdecouple']; print(loaded.__file__, loaded.status().opt_ins)"
    result = environment.python("-c", report, DSDECOUPLE="isolate")
    assert result.stdout + result.stderr == f"{location / 'dsdecouple' / '__init__.py'} ('isolate',)\n"


def assert_the_check_passes(environment):
    result = run(environment.root / "bin" / "dsdecouple", "check", cwd=environment.root)
    assert "The layer matches PyTorch" in result.stdout


def assert_uninstall_leaves_nothing(environment):
    environment.python("-m", "pip", "uninstall", "--yes", "dsdecouple")
    assert list(environment.root.rglob("*dsdecouple*")) == []


def test_wheel_built_from_the_sdist(environment, source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    environment.install(*source.glob("dist/*.whl"))
    assert_flag_loads_the_package(environment, environment.site_packages)

    installed = environment.site_packages / "dsdecouple"
    for file in [source / "dsdecouple" / "py.typed", *source.glob("dsdecouple/**/*.py")]:
        assert (installed / file.relative_to(source / "dsdecouple")).exists()

    environment.python("-c", "import sys; assert 'dsdecouple' not in sys.modules")
    result = environment.python("-c", "print('undisturbed')", DSDECOUPLE="typo")
    assert result.stdout + result.stderr == "undisturbed\n"

    program = f"""
import site, sys
finders = sys.meta_path.copy()
site.addsitedir({str(environment.site_packages)!r})  # Runs the start-up file again.
assert sys.meta_path == finders

import deepspeed
assert hasattr(deepspeed.DeepSpeedEngine, "optimizer_step")
assert sys.modules["dsdecouple"].status().opt_ins == ("isolate", "phases", "accelerate", "lightning")
"""
    environment.python("-c", program, DSDECOUPLE="1")
    assert_the_check_passes(environment)
    assert_uninstall_leaves_nothing(environment)


def test_sdist(environment, source):
    run(sys.executable, "-m", "build", "--no-isolation", "--sdist", cwd=source)
    environment.install(*source.glob("dist/*.tar.gz"))
    assert_the_check_passes(environment)
    assert_uninstall_leaves_nothing(environment)


def test_git_url(environment, source):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for command in (("init",), ("add", "."), (*identity, "commit", "--message=Snapshot")):
        run("git", *command, cwd=source)
    environment.install(f"git+{source.as_uri()}")
    assert_flag_loads_the_package(environment, environment.site_packages)
    assert_the_check_passes(environment)
    assert_uninstall_leaves_nothing(environment)


def test_editable(environment, source):
    environment.install("--editable", source)
    assert_flag_loads_the_package(environment, source)
    assert_uninstall_leaves_nothing(environment)
