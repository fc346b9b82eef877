"""Runs each test that is marked `ranks`, or has a `world` parameter, on that many real ranks."""

import pytest

pytest.register_assert_rewrite("tests.harness")

from tests.harness import ops  # noqa: E402
from tests.harness.ranks import Pools  # noqa: E402

_pools = Pools()


@pytest.fixture(scope="session", autouse=True)
def _ops_compiled_ahead(request):
    needed = any(item.path.name == "test_compiled_optimizers.py" for item in request.session.items)
    job = ops.start_compiling() if needed and ops.CAN_COMPILE else None
    yield
    if job is not None:
        job.wait(timeout=400)  # Killing it would leave torch's lock behind.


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
