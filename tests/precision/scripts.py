"""Models and scripts in mixed precision, which cast nothing by hand."""

import torch
import torch.distributed as dist
from accelerate import DeepSpeedPlugin
from torch import nn

from tests.accelerate_opt_in import runs
from tests.harness import models
from tests.harness.parity import assert_close
from tests.harness.setups import STAGES, config_for, device, tolerance_of
from tests.weights.test_uses import MIXED

BF16 = [f"{stage}-bf16" for stage in STAGES]
FP16 = [f"{stage}-fp16" for stage in STAGES]


class Rotary(nn.Module):
    """Frequencies in a frozen parameter. At these positions, 16 bits get the angles wrong by a radian."""

    def __init__(self):
        super().__init__()
        self.frequencies = nn.Parameter(0.93 ** torch.arange(1.0, 8), requires_grad=False)
        self.first, self.norm, self.last = nn.Linear(5, 7), nn.LayerNorm(7), nn.Linear(7, 1)

    def forward(self, x):
        angles = (1000 + 100 * x[:, :1]) * self.frequencies
        return self.last(self.norm(self.first(x) * angles.cos()))


class Everything(nn.Module):
    """Layers that autocast does not lower, and parameters that meet the fp32 input bare."""

    def __init__(self):
        super().__init__()
        self.table, self.norm, self.slope = nn.Embedding(11, 6), nn.LayerNorm(5), nn.PReLU()
        self.first, self.attention = nn.Linear(5, 6), nn.MultiheadAttention(6, 2)
        self.recurrent = nn.RNN(6, 6)
        self.scale, self.mask_token = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.randn(5))

    def forward(self, x):
        x, tokens = x.clone(), (x[:, 1] * 16).long() % 11
        x[x[:, 0] > 0] = self.mask_token
        hidden = self.first(self.slope(self.norm(x))) + self.table(tokens)
        hidden = hidden + self.attention(hidden, hidden, hidden)[0] + self.recurrent(hidden)[0]
        return (hidden @ self.table.weight.T)[:, :1] * self.scale.exp() / 8


def convolutional():
    blocks = [
        (nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.SiLU()) for a, b in ((1, 6), (6, 6))
    ]
    return nn.Sequential(*blocks[0], *blocks[1], nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 4))


def images(number):
    """Noisy pictures with a bright corner, and which corner that is."""
    generator = torch.Generator().manual_seed(2 * number + dist.get_rank())
    labels = torch.randint(4, (16,), generator=generator)
    corners = nn.functional.one_hot(labels, 4).float().view(16, 1, 2, 2)
    pictures = nn.functional.interpolate(corners, 8) + torch.randn(16, 1, 8, 8, generator=generator)
    return pictures.to(device()), labels.to(device())


def as_initialized(make_model, seed=0):
    """A model whose weights have all the bits of fp32."""
    torch.manual_seed(seed)
    return make_model()


def switch_of(setup):
    return "fp16" if "fp16" in setup or "autocast16" in setup else "bf16"


def accelerator_for(setup, switch, config=None, zero_init=False):
    """Only the switch asks for bf16. fp16 gets a loss scale in the config, to skip no update."""
    if setup == runs.DDP:
        accelerator = runs.make_accelerator(setup, mixed_precision="no")
        accelerator.native_amp, accelerator.state._mixed_precision = True, switch  # It has fp16 on GPUs only.
        return accelerator
    config = config_for(setup.replace("-bf16", ""), **{"zero": MIXED, **(config or {})})
    plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=zero_init)
    return runs.make_accelerator(setup, plugin=plugin, mixed_precision=switch)


def on_both(script, setup, **options):
    """What `script(accelerator)` returns on DeepSpeed, and on DDP."""
    results = []
    for each in (setup, runs.DDP):
        with runs.fresh_process():
            results.append(script(accelerator_for(each, switch_of(setup), **options)))
    return results


def assert_as_ddp(script, setup, tolerance=None, **options):
    assert_close(*on_both(script, setup, **options), tolerance or tolerance_of(setup))


def changes(model, start):
    """How the fp32 weights have changed."""
    return {name: weight - start[name] for name, weight in runs.weights(model).items()}


def trained(accelerator, make_model, numbers=range(3), optimizer=models.plain_sgd):
    module = as_initialized(make_model)
    start = runs.weights(module)
    model, optimizer = accelerator.prepare(module, optimizer(module))
    runs.train(accelerator, model, optimizer, numbers)
    return model, optimizer, start
