"""The recipes in the guide, on DeepSpeed and on plain PyTorch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.harness import manual, models
from tests.harness.parity import backward_on, batch, check, loss_on, weights_of
from tests.harness.reference import Reference
from tests.harness.setups import STAGES

pytestmark = [pytest.mark.ranks(2), pytest.mark.parametrize("setup", [*STAGES, "z3-bf16", "z2-fp16"])]


def recipe(name):
    blocks = [*manual.blocks_of("docs/guide/loop.md"), *manual.blocks_of("docs/guide/gradients.md")]
    return manual.run("\n".join(block for block in blocks if "def " in block))[name]


def test_skipping_spikes(setup):
    def loop(engine):
        code = manual.block_with("docs/guide/loop.md", "norm < 100")
        spiked = lambda engine, number: loss_on(engine, number) * (200 if number == 2 else 1)  # noqa: E731
        manual.run(code, engine=engine, batches=range(6), loss_of=spiked)

    assert check(loop, setup, gas=2).global_steps == 2


def test_clip_to_median(setup):
    def loop(engine):
        history = []
        for number in range(4):
            engine.backward(loss_on(engine, number) * (1 + number))
            recipe("clip_to_median")(engine, history)
        assert max(history) > 1.5 * history[0]
        return history

    check(loop, setup)


def test_divide_by_tokens(setup):
    masks = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 1], [0, 1, 1, 1], [1, 1, 1, 1]])

    def loop(engine):
        counts, total = [], 0
        for number, mask in enumerate(masks):
            x = batch(engine, number)
            losses = (engine(x) - 1).square().flatten()
            if isinstance(engine, Reference):  # The mean over all tokens of the window.
                total += (losses * mask.to(x.device)).sum() / masks.view(2, -1).sum(1)[number // 2]
                if number % 2:
                    total.backward()
                    engine.optimizer_step()
                    engine.zero_grad()
                    total = 0
            else:
                own = mask.chunk(2)[dist.get_rank()].to(x.device)
                engine.backward((losses * own).sum(), scale_wrt_gas=False)
                recipe("divide_by_tokens")(engine, own.sum().item(), counts)

    check(loop, setup, gas=2)


def test_log_layer_norms(setup):
    def loop(engine):
        logged = []
        for number in range(2):
            backward_on(engine, number)
            recipe("log_layer_norms")(engine, logged.append)
        assert list(logged[0]) == ["first", "middle", "tied", "last"]
        return logged

    check(loop, setup)


def test_clip_adaptively(setup):
    def loop(engine):
        for number in range(2):
            backward_on(engine, number)
            recipe("clip_adaptively")(engine, ratio=0.3)

    check(loop, setup)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 3), nn.Linear(3, 1)

    def forward(self, x):
        return self.head(self.table(x.argsort(1)).tanh().cumsum(1).mean(1)).float()


def test_train_rows(setup):
    def loop(engine):
        before = weights_of(engine)["table.weight"]
        for number in range(2):
            backward_on(engine, number)
            recipe("train_rows")(engine, engine.module.table, [1, 3])
        moved = (weights_of(engine)["table.weight"] != before).any(1)
        assert moved.tolist() == [False, True, False, True, False]

    check(loop, setup, model=Lookup, optimizer=models.plain_sgd)
