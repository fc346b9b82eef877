"""Runs each test that is marked `ranks`, or has a `world` parameter, on that many real ranks."""

import os

import pytest
import torch

os.environ["HF_HUB_OFFLINE"] = "1"  # On some CPUs, importing bitsandbytes would download a kernel.
pytest.register_assert_rewrite("tests.harness")

from tests.harness import cores, simulated  # noqa: E402
from tests.harness.ranks import Pools, importing  # noqa: E402
from tests.harness.selections import NOT_SIMULATED, SELECTIONS, chosen, left_to_matrices  # noqa: E402

_pools = Pools()


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail if there is no GPU")
    parser.addoption("--simulated", action="store_true", help="give all ranks the simulated device")


def pytest_xdist_auto_num_workers():
    # Several GPUs mean NCCL, whose kernels would spin while another worker's ranks have their turn.
    return 0 if torch.accelerator.device_count() > 1 else cores.worker_count()


def pytest_configure(config):
    if config.getoption("gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("torch finds no GPU. Check the driver, and that torch is a CUDA build.")
    if config.getoption("simulated"):
        simulated.install()
    if worker := getattr(config, "workerinput", None):
        cores.take_share(int(worker["workerid"].removeprefix("gw")), worker["workercount"])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing():
        return (yield)


@pytest.hookimpl(tryfirst=True)  # Before -m deselects.
def pytest_collection_modifyitems(config, items):
    if config.getoption("simulated"):
        items[:] = [
            item for item in items if _runs_on_ranks(item) and not item.nodeid.startswith(NOT_SIMULATED)
        ]
    collected = [item.nodeid for item in items]
    marked = {name: chosen(selection, collected) for name, selection in SELECTIONS.items()}
    for name, test_ids in {**marked, "matrix": left_to_matrices(collected)}.items():
        for item in items:
            if item.nodeid in test_ids:
                item.add_marker(name)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    # It imports DeepSpeed, which has to come after the simulated device.
    from tests.harness.setups import why_not_on_this_release

    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    marker = pyfuncitem.get_closest_marker("ranks")
    simulate = pyfuncitem.get_closest_marker("simulated") is not None
    if reason := why_not_on_this_release(str(arguments.get("setup"))):
        pytest.skip(reason)
    if not _runs_on_ranks(pyfuncitem):
        return None
    if simulate and not simulated.build.compiler():
        pytest.skip("needs a C++ compiler")  # CI also runs `make simulated`, which fails without one.
    world = arguments.get("world") or (marker.args[0] if marker else 2)
    _pools.run(world, pyfuncitem.obj, arguments, simulate=simulate, **(marker.kwargs if marker else {}))
    return True


@pytest.fixture
def on_ranks():
    """For a test that needs several numbers of ranks: `on_ranks(world, function, **arguments)`."""
    return lambda world, function, **arguments: _pools.run(world, function, arguments)


@pytest.fixture
def is_killed():
    """As `on_ranks`, for a function in which a rank may kill itself. Returns whether one has."""
    return lambda world, function, **arguments: _pools.run_until_killed(world, function, arguments)


def _runs_on_ranks(item):
    return "world" in item._fixtureinfo.argnames or any(map(item.get_closest_marker, ("ranks", "simulated")))


def pytest_sessionfinish():
    _pools.close()
