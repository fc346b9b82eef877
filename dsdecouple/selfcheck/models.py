"""The check's tiny models: a plain one, one that AutoTP splits, and one with experts for AutoEP."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dsdecouple.backend import parallelism
from dsdecouple.selfcheck.config_file import Config

WIDTH = 9
_HIDDEN = 32  # A grouped matrix product needs multiples of 16 bytes.

SPLITS = {
    "use_default_specs": False,
    "layer_specs": [
        {"patterns": [r"^0\.weight$"], "partition_type": "column"},
        {"patterns": [r"^2\.weight$"], "partition_type": "row"},
    ],
}
"""AutoTP's `partition_config`. The last layer stays whole."""
EXPERTS = {"preset_model": "mixtral", "moe_layer_pattern": r"2\.mlp"}
"""What AutoEP has to know of the model."""


def model_for(config: Config, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    if experts := config.get("expert_parallel"):
        mixture = _Block(2 * experts["autoep_size"])
        model = _layers(_HIDDEN, mixture, _HIDDEN)
        vars(model)["config"] = SimpleNamespace(num_experts_per_tok=len(mixture.mlp.gate.weight))
    else:
        hidden = 4 * config["tensor_parallel"]["autotp_size"] if "tensor_parallel" in config else 17
        model = _layers(hidden, nn.Linear(hidden, 15), 15)
    for param in model.parameters():
        param.data = (param.data * 256).round() / 256  # Exact in every precision.
    return model


def own_parts(engine: Any, whole: nn.Module) -> list[Tensor]:
    """For each of an engine's parameters, what this rank has of the same model in plain PyTorch."""
    named: dict[str, Tensor] = dict(whole.named_parameters())
    if (fused := named.get("2.mlp.experts.gate_up_proj")) is not None:
        w1, w3 = fused.chunk(2, 1)
        experts = {"w1": w1, "w2": named["2.mlp.experts.down_proj"], "w3": w3}
        named |= {f"2.mlp.experts.{name}": weight for name, weight in experts.items()}
        named["2.mlp.router.gate.weight"] = named["2.mlp.gate.weight"]
    parts = []
    for name, param in engine.module.named_parameters():
        part = named[name]
        if (group := parallelism.split_over(engine, param)) is not None:
            part = part.chunk(dist.get_world_size(group), dim=int(name == "2.weight"))[dist.get_rank(group)]
        parts.append(part)
    return parts


def _layers(first: int, middle: nn.Module, last: int) -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, first), nn.Tanh(), middle, nn.Tanh(), nn.Linear(last, WIDTH))


class _Block(nn.Module):
    def __init__(self, experts: int) -> None:
        super().__init__()
        self.mlp, self._experts = _Mixture(experts), experts

    def forward(self, x: Tensor) -> Any:
        # With the factors here and not in the weights, those move by more than 16 bits round away.
        return x + self._experts * self.mlp(4 * x[None])[0]


class _Mixture(nn.Module):
    """Mixtral's layer. Every row goes to every expert, since rounding would change a choice."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.gate = nn.Linear(_HIDDEN, count, bias=False)
        self.experts = nn.Module()
        self.experts.gate_up_proj = nn.Parameter(torch.randn(count, 2 * _HIDDEN, _HIDDEN) / 32)
        self.experts.down_proj = nn.Parameter(torch.randn(count, _HIDDEN, _HIDDEN) / (8 * count))

    def forward(self, x: Tensor) -> Tensor:
        gate, up = torch.einsum("bsh,eih->bsei", x, self.experts.gate_up_proj).chunk(2, -1)
        outputs = torch.einsum("bsei,ehi->bseh", nn.functional.silu(gate) * up, self.experts.down_proj)
        return torch.einsum("bse,bseh->bsh", self.gate(x).softmax(-1), outputs)
