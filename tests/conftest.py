"""Runs each test that is marked `ranks`, or has a `world` parameter, on that many real ranks."""

import pytest
import torch

pytest.register_assert_rewrite("tests.harness")

from tests.harness import cores  # noqa: E402
from tests.harness.ranks import Pools, importing  # noqa: E402
from tests.harness.selections import SELECTIONS, chosen  # noqa: E402

_pools = Pools()


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail if there is no GPU")


def pytest_xdist_auto_num_workers():
    # Several GPUs mean NCCL, whose kernels would spin while another worker's ranks have their turn.
    return 0 if torch.accelerator.device_count() > 1 else cores.worker_count()


def pytest_configure(config):
    if config.getoption("gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("torch finds no GPU. Check the driver, and that torch is a CUDA build.")
    if worker := getattr(config, "workerinput", None):
        cores.take_share(int(worker["workerid"].removeprefix("gw")), worker["workercount"])


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with importing():
        return (yield)


@pytest.hookimpl(tryfirst=True)  # Before -m deselects.
def pytest_collection_modifyitems(items):
    for name, selection in SELECTIONS.items():
        test_ids = chosen(selection, [item.nodeid for item in items])
        for item in items:
            if item.nodeid in test_ids:
                item.add_marker(name)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    marker = pyfuncitem.get_closest_marker("ranks")
    if "world" not in arguments and marker is None:
        return None
    world = arguments.get("world") or marker.args[0]
    _pools.run(world, pyfuncitem.obj, arguments, **(marker.kwargs if marker else {}))
    return True


def pytest_sessionfinish():
    _pools.close()
