"""The simulated device finds the faults that are planted here, and nothing in code that is right."""

import contextlib
import copy
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness.setups import device
from tests.harness.simulated import counting, refusing_races, reports

pytestmark = pytest.mark.simulated


def ones(size=4):
    return torch.ones(size, device=device())


def pinned(size=4):
    return torch.zeros(size).pin_memory()


def side_stream():
    stream = torch.Stream()
    stream.wait_stream(torch.accelerator.current_stream())
    return stream


@contextlib.contextmanager
def races(expected):
    with counting() as counts:
        yield counts
    assert counts.races == expected, counts.where("races")
    reports.races.clear()  # Or they would fail the test.


def test_each_rank_has_a_device_of_its_own():
    assert ones().device == device() == torch.device("sim", dist.get_rank())
    with pytest.raises(RuntimeError, match="belongs to another rank"):
        torch.ones(1, device=f"sim:{1 - dist.get_rank()}")


def test_it_computes_what_a_cpu_does():
    torch.manual_seed(0)
    on_host = nn.Sequential(
        nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.GELU(), nn.LayerNorm(4), nn.Linear(4, 1)
    )
    on_device, x = copy.deepcopy(on_host).to(device()), torch.randn(6, 2, 5)
    on_host(x).square().mean().backward()
    on_device(x.to(device())).square().mean().backward()
    for expected, actual in zip(on_host.parameters(), on_device.parameters(), strict=True):
        assert actual.grad.device == device()
        torch.testing.assert_close(actual.grad.cpu(), expected.grad)


MIXED = {
    "add": lambda: ones() + torch.ones(4),
    "add to the host's": lambda: torch.ones(4).add_(ones()),
    "add to the host's number": lambda: torch.tensor(1.0).add_(ones().sum()),
    "stack": lambda: torch.stack([ones().sum(), torch.tensor(1.0)]),
    "foreach": lambda: torch._foreach_add_([ones()], [torch.ones(4)]),
    "index_select": lambda: ones().index_select(0, torch.tensor([1])),
    "index the host's": lambda: torch.ones(4)[ones().long()],
    "equal": lambda: torch.equal(ones(), torch.ones(4)),
}


@pytest.mark.parametrize("case", MIXED)
def test_mixed_devices_raise(case):
    with pytest.raises(RuntimeError, match="same device"):
        MIXED[case]()


def test_what_cuda_lets_mix():
    assert (torch.tensor(2.0) * ones() + torch.tensor(1.0)).tolist() == [3] * 4
    assert ones().cumsum(0)[torch.tensor([3])].item() == 4
    targets = [ones(), torch.ones(4)]
    torch._foreach_copy_(targets, [torch.zeros(4), ones() * 2])
    assert [target.sum().item() for target in targets] == [0, 8]


def test_a_foreach_operation_marks_its_tensors_as_changed():
    tensor = ones()
    before = tensor._version
    torch._foreach_add_([tensor], 1)
    assert tensor._version == before + 1


def test_the_norm_of_a_large_tensor_is_as_exact_as_cudas():
    (norm,) = torch._foreach_norm([ones(4_000_000) / 10])
    assert (norm.dtype, norm.item()) == (torch.float32, pytest.approx(200, rel=1e-6))


def test_collectives_take_what_nccl_takes():
    total = ones() * (dist.get_rank() + 1)
    dist.all_reduce(total)
    assert total.tolist() == [3] * 4
    mean = ones().long() * (2 + 4 * dist.get_rank())
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    assert mean.tolist() == [4] * 4
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(4))
    with pytest.raises(ValueError, match="must be on the device"):
        dist.all_gather([torch.ones(4), torch.ones(4)], ones())
    with pytest.raises(ValueError, match="contiguous"):
        dist.all_reduce(ones()[::2])
    with pytest.raises(TypeError, match="data type"):
        dist.all_reduce(ones().short())


def test_the_backward_runs_on_another_thread_and_on_the_forwards_stream():
    leaf, seen = ones().requires_grad_(), []
    with side_stream() as side:
        result = leaf * 2
        loss = result.sum()
    result.register_hook(lambda _: seen.extend([threading.get_ident(), torch.accelerator.current_stream()]))
    with races(0):
        loss.backward()
        assert leaf.grad.tolist() == [2] * 4
    assert seen[0] != threading.get_ident()
    assert seen[1] == side


def test_it_counts_the_memory_in_use():
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    ones(1024)
    assert torch.accelerator.memory_allocated() == before
    assert torch.accelerator.max_memory_allocated() == before + 4096


def test_autocast():
    with torch.autocast(device().type, torch.bfloat16):
        product = nn.functional.linear(ones(), ones().view(1, 4))
        assert (product.dtype, product.softmax(0).dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [("zero_", "sum", 1), ("sum", "zero_", 1), ("zero_", "zero_", 1), ("sum", "sum", 0)],
)
def test_two_streams_race_where_one_writes(first, second, expected):
    tensor = ones()
    with races(expected):
        with side_stream():
            getattr(tensor, first)()
        getattr(tensor, second)()


def test_only_parts_that_overlap_race():
    tensor = ones()
    with side_stream():
        tensor[:2].zero_()
    with races(0):
        tensor[2:].zero_()
    with races(1) as counts:
        tensor[1:].zero_()
    assert counts.where("races").count("test_only_parts_that_overlap_race") == 2


ORDERINGS = {
    "wait_stream": lambda side: torch.accelerator.current_stream().wait_stream(side),
    "event": lambda side: side.record_event().wait(),
    "host waits for the event": lambda side: side.record_event().synchronize(),
    "host waits for the stream": lambda side: side.synchronize(),
    "host waits for the device": lambda _side: torch.accelerator.synchronize(),
}


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_an_ordered_access_is_no_race(ordering):
    tensor = ones()
    with races(0):
        with side_stream() as side:
            tensor.zero_()
        ORDERINGS[ordering](side)
        tensor.add_(1)


def test_waiting_for_something_else_orders_nothing():
    tensor = ones()
    with side_stream() as side:
        too_early = side.record_event()
        tensor.zero_()
    too_early.synchronize()
    ones().sum().item()
    with races(1):
        tensor.sum()


@pytest.mark.parametrize("waits", [False, True])
def test_a_collective_in_the_background(waits):
    tensor = ones()
    with races(0 if waits else 1) as counts:
        work = dist.all_reduce(tensor, async_op=True)
        if waits:
            work.wait()
        tensor.sum()
    assert counts.syncs == 0


@pytest.mark.parametrize("read", ["sum", "clone", "tolist", "numpy"])
def test_the_host_reads_pinned_memory_before_it_is_filled(read):
    buffer = pinned().copy_(ones(), non_blocking=True)
    with races(1):
        getattr(buffer[1:], read)()
    torch.accelerator.current_stream().synchronize()
    with races(0):
        getattr(buffer[1:], read)()


def test_the_host_writes_pinned_memory_before_it_is_sent():
    buffer = pinned()
    with races(0):
        buffer.to(device(), non_blocking=True)
        buffer.sum()
    with races(1):
        buffer.fill_(1)


@pytest.mark.parametrize("recorded", [False, True])
def test_freed_memory_that_another_stream_still_reads(recorded):
    tensor = ones()
    with side_stream() as side:
        tensor.sum()
    if recorded:
        tensor.record_stream(side)
    del tensor
    with races(0 if recorded else 1):
        ones()


def test_a_race_fails_its_test():
    tensor = ones()

    def racing():
        with side_stream():
            tensor.zero_()
        tensor.zero_()

    with pytest.raises(AssertionError, match="Unordered accesses"):
        refusing_races()(racing)()
    reports.races.clear()


COSTS = {  # Syncs, operations and collectives.
    "views and empty": (lambda x: (x[1:].view(1, 3).t().detach(), torch.empty_like(x)), (0, 0, 0)),
    "on the host": (lambda _x: torch.ones(4).sum().item(), (0, 0, 0)),
    "two kernels": (lambda x: (x + 1).norm(), (0, 2, 0)),
    "foreach": (lambda x: torch._foreach_mul_(list(x), 2.0), (0, 1, 0)),
    "item": (lambda x: x[0].item(), (1, 1, 0)),
    "if": (lambda x: bool(x[0]), (1, 1, 0)),
    "tolist": (lambda x: x.tolist(), (1, 1, 0)),
    "nonzero": (lambda x: x.nonzero(), (1, 1, 0)),
    "mask": (lambda x: x[x > 0], (1, 2, 0)),
    "tensor": (lambda _x: torch.tensor([1.0], device=device()), (1, 1, 0)),
    "full": (lambda _x: torch.full((1,), 1.0, device=device()), (0, 1, 0)),
    "blocking upload": (lambda x: x.copy_(pinned()), (1, 1, 0)),
    "upload": (lambda x: x.copy_(torch.ones(4), non_blocking=True), (0, 1, 0)),
    "download": (lambda x: pinned().copy_(x, non_blocking=True), (0, 1, 0)),
    "pageable download": (lambda x: torch.ones(4).copy_(x, non_blocking=True), (1, 1, 0)),
    "all_reduce": (dist.all_reduce, (0, 0, 1)),
    "synchronize": (lambda _x: torch.accelerator.synchronize(), (1, 0, 0)),
    "backward": (lambda x: x.requires_grad_().exp().backward(x), (0, 2, 0)),
}


@pytest.mark.parametrize("case", COSTS)
def test_counts(case):
    (work, expected), tensor = COSTS[case], ones()
    with counting() as counts:
        work(tensor)
    assert (counts.syncs, counts.operations, counts.collectives) == expected, counts.where("operations")


def test_counts_name_their_sites():
    with counting() as counts:
        for _ in range(2):
            ones().sum().item()
    assert counts.where("syncs").startswith("2 x a stream at simulated/test_device.py:")
    assert "2 x aten::sum at simulated/test_device.py:" in counts.where("operations")
