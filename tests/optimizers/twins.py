"""An engine, and plain PyTorch stepping the same optimizer on that engine's gradients.

Many optimizers normalize, which would magnify the rounding of a 16-bit backward. This way the update alone is
compared, as closely in every precision as in fp32.
"""

import torch
import torch.distributed as dist

from dsdecouple.state import registry
from tests.harness.parity import assert_same_changes, make_engine, make_reference, weights_of
from tests.harness.setups import device


class Unpadded(torch.nn.Sequential):
    """DeepSpeed 0.19 leaves ZeRO-3's padding uninitialized, and an optimizer on flat shards sees it."""

    def __init__(self):
        super().__init__(torch.nn.Linear(5, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1, bias=False))

    def forward(self, x):
        return super().forward(x.to(next(self.parameters()).dtype)).float()


def loss_on(engine, number):
    """Of the same six rows on any number of ranks."""
    x = (torch.randn(6, 5, generator=torch.Generator().manual_seed(number)) * 16).round() / 16
    x = x.to(device()).chunk(dist.get_world_size())[dist.get_rank()]
    return (engine(x) - x.sum(1, keepdim=True).sin() - 1).square().mean()


def train(engine, numbers, parts=lambda engine, number: None):
    for number in numbers:
        engine.backward(loss_on(engine, number), inputs=parts(engine, number))
        engine.accumulation_boundary()
        engine.clip_grad_norm_(4.0)
        yield number
        assert engine.optimizer_step()
        engine.zero_grad()


def run(engine, numbers, parts=lambda engine, number: None):
    return list(train(engine, numbers, parts))


def some_parts(engine, number):
    """Parameters miss different updates, also the first."""
    module = engine.module
    return [[module.first, module.last], None, [module.tied], None][number % 4]


def kind_of(engine):
    return registry.controller_of(engine).view.choice.kind.value


class Twins:
    def __init__(self, setup, optimizer, tolerance=1e-4, **options):
        self.reference = make_reference(setup, optimizer=optimizer, **options)
        self.start, self.tolerance = weights_of(self.reference), tolerance
        self.engine = make_engine(setup, optimizer=optimizer, **options)
        self.engine.start_phases()

    @property
    def optimizers(self):
        return self.engine.basic_optimizer, self.reference.optimizer

    def train(self, numbers, parts=lambda engine, number: None):
        pairs = list(zip(self.engine.module.parameters(), self.reference.module.parameters(), strict=True))
        for number in train(self.engine, numbers, parts):
            for ours, theirs in pairs:
                self.reference.set_grad(theirs, self.engine.get_grad(ours))
            torch.manual_seed(number)
            self.reference.optimizer_step()
            torch.manual_seed(number)
        return self

    def check(self):
        """The master weights, and that the model has them too."""
        assert_same_changes(self.engine, self.reference, self.start, self.tolerance)
        masters = weights_of(self.engine)
        with self.engine.keep_gathered():
            for name, param in self.engine.module.named_parameters():
                assert torch.equal(param.detach().cpu(), masters[name].to(param.dtype)), name
