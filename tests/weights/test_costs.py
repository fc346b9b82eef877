"""The collectives, host syncs and memory that uses of weights take, on the simulated device."""

import io
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dsdecouple.backend.params import unwatched
from dsdecouple.weights.aliases import Alias
from tests.harness import models
from tests.harness.parity import check_many, is_released, make_engine, update
from tests.harness.setups import device
from tests.harness.simulated import counting
from tests.simulated.test_counts import WITHOUT_TIMER
from tests.simulated.test_races import OPTIONS, backward, batches
from tests.weights.test_uses import RELEASING

pytestmark = pytest.mark.simulated

WIDTH = 32
TENSOR = 4 * WIDTH * WIDTH


def engine_with(layers, **options):
    def model():
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))

    options = {"optimizer": models.plain_sgd, "zero": RELEASING, "timers": WITHOUT_TIMER, **options}
    return make_engine("z3", model=model, **options)


class DeviceMemory(TorchDispatchMode):
    """The most bytes that new matrices on the device hold at once. Aliases hold none."""

    def __init__(self):
        super().__init__()
        self.peak, self._live = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for storage in self.storages(result) - self.storages((args, kwargs)):
            self._live[storage] = storage.nbytes()
            self.peak = max(self.peak, sum(self._live.values()))
        return result

    @staticmethod
    def storages(values):
        with unwatched():
            plain = (
                each for each in tree_leaves(values) if torch.is_tensor(each) and type(each) is not Alias
            )
            on_device = (each.untyped_storage() for each in plain if each.device.type == device().type)
            return {storage for storage in on_device if storage.nbytes() >= TENSOR / 2}


def penalize(engine):
    loss = engine(torch.ones(2, WIDTH, device=device())).square().mean()
    engine.backward(loss + sum(param.square().sum() for param in engine.parameters()))


def save(engine):
    if dist.get_rank() == 0:
        torch.save(engine.module.state_dict(), io.BytesIO())
    dist.barrier()


def load(engine):
    engine.module.load_state_dict({name: torch.ones(WIDTH, WIDTH) for name in engine.module.state_dict()})


@pytest.mark.parametrize("work", [penalize, save, load])
def test_ten_times_the_tensors_take_no_more_memory(work):
    peaks = []
    for layers in (4, 40):
        engine = engine_with(layers)
        engine.start_phases()
        with DeviceMemory() as memory:
            work(engine)
        peaks.append(memory.peak)
        assert all(map(is_released, engine.parameters()))
        engine.destroy()
    assert max(peaks) <= 8 * TENSOR, peaks  # Gloo's threads let go of a buffer when they get to it.


def test_shapes_elementwise_edits_and_an_average_take_no_collective_and_no_sync():
    student, teacher = engine_with(3), engine_with(3, optimizer=None)
    student.start_phases()
    mask = torch.ones(WIDTH, WIDTH, device=device())
    with counting() as counts, torch.no_grad():
        assert [param.shape for param in student.parameters()] == [(WIDTH, WIDTH)] * 3
        teacher.load_state_dict(student.state_dict())
        torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.1)
        for own, followed in zip(teacher.parameters(), student.parameters(), strict=True):
            own.data.mul_(0.9).add_(followed.data, alpha=0.1)
            followed.clamp_(-1, 1).mul_(mask)[0].zero_()
    assert (counts.collectives, counts.syncs) == (0, 0), counts


@pytest.mark.parametrize("setup", ["z3-bf16", "z3-offload-params"])
@pytest.mark.parametrize("threshold", [0, 10])
def test_edits_and_reads_are_ordered_with_zero3s_streams(setup, threshold):
    def loop(student, teacher):
        student.start_phases()
        for x in batches(student):
            with torch.no_grad():
                teacher(x)  # It leaves prefetches under way.
                for own, followed in zip(teacher.parameters(), student.parameters(), strict=True):
                    own.lerp_(followed, 0.5)
                    followed.mul_(0.9).sub_(own.flip(0), alpha=0.1)
            backward(student, x + teacher(x).mean(1, keepdim=True))
            update(student)

    options = {**OPTIONS, "zero": {"stage3_param_persistence_threshold": threshold}}
    check_many(loop, (setup, options), (setup, {**options, "optimizer": None, "seed": 1}))
