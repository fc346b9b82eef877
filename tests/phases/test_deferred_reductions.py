"""`coalesce_grad_reduction()` and `no_sync()`: stock's bits in a stock loop, or else PyTorch's result."""

from contextlib import nullcontext
from functools import partial

import pytest

from dsdecouple.requirements import is_before
from tests.harness.parity import assert_as_stock, backward_on, check, update
from tests.harness.reference import Reference

COALESCE = "coalesce_grad_reduction"
# On a CPU, an older stock does not reduce these at all.
SCATTERED = [] if is_before("0.19.8") else ["z1-overlap-scattered", "z2-overlap-scattered", "z1-scattered"]


def window(engine, first, *, block=COALESCE, inside=4, boundary_at=3):
    """Four backwards, of which the first few are inside the block."""
    is_engine = not isinstance(engine, Reference)

    def backwards(parts):
        for part in parts:
            if is_engine and boundary_at is not None:
                engine.set_gradient_accumulation_boundary(part == boundary_at)
            backward_on(engine, first + part)

    with getattr(engine, block)() if is_engine else nullcontext():
        backwards(range(inside))
    backwards(range(inside, 4))


def stock_loop(engine, **options):
    for first in (0, 4):
        window(engine, first, **options)
        engine.step()


def driven_loop(engine, **options):
    engine.start_phases()
    norms = []
    for first in (0, 4):
        window(engine, first, **options)
        norms.append(update(engine, 0.5))
    return norms


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("setup", "inside", "boundary_at"),
    [
        *((f"z1-overlap{option}", 4, 3) for option in ("", "-allreduce", "-offload", "-bf16")),
        *((setup, 4, 3) for setup in SCATTERED),
        ("z3-overlap-scattered", 4, 3),
        ("z1-overlap", 4, None),
    ],
)
def test_a_stock_loop_coalesces_as_in_stock(setup, inside, boundary_at):
    assert_as_stock(partial(stock_loop, inside=inside, boundary_at=boundary_at), setup)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize(
    ("block", "inside", "boundary_at"),
    [(COALESCE, 4, 3), (COALESCE, 2, None), ("no_sync", 3, None), ("no_sync", 4, 3)],
)
@pytest.mark.parametrize("setup", ["z1-overlap", "z1-overlap-scattered"])
def test_a_driven_loop(setup, block, inside, boundary_at, world):
    check(partial(driven_loop, block=block, inside=inside, boundary_at=boundary_at), setup)
