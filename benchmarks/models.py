"""The models that are timed."""

from collections.abc import Callable

import deepspeed
import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY = 8192
SIZES = {"tiny": (64, 2), "small": (256, 4), "usual": (512, 6), "large": (1280, 12)}  # width and depth
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query_key_value, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        heads = (
            self.query_key_value(self.before_attention(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        )
        x = x + self.mix(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.before_mlp(x))))


class GPT(nn.Module):
    def __init__(self, size: str) -> None:
        super().__init__()
        width, depth = SIZES[size]
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.loss(self.embedding(tokens[:, :-1]), tokens)

    def loss(self, embedded: Tensor, tokens: Tensor) -> Tensor:
        logits = self.head(self.norm(self.blocks(embedded)))
        return F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())


class Adapter(nn.Module):
    """LoRA of rank 8 beside a layer that is left out, since it would only add time to the forward."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, 8, bias=False), nn.Linear(8, width, bias=False)
        nn.init.normal_(self.up.weight, std=1e-3)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.up(self.down(x))


def adapters(tensors: int, width: int) -> nn.Module:
    return nn.Sequential(*(Adapter(width) for _ in range(tensors // 2)))


def mlp(width: int, depth: int) -> nn.Module:
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))


def adamw(params: object) -> torch.optim.Optimizer:
    return torch.optim.AdamW(params, lr=1e-5, fused=True)


def torch_update(model: nn.Module, max_norm: float) -> Callable[[], None]:
    optimizer = adamw(model.parameters())

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()

    return update


def engine_for(
    model: nn.Module,
    stage: int,
    precision: str,
    max_norm: float,
    accumulation: int = 1,
    optimizer: torch.optim.Optimizer | None = None,
    **zero: object,
) -> object:
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": max_norm,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # A bucket of the default size would dwarf these models, and hide any change in memory.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 5_000_000, **zero},
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 7},
    }
    model = model.to(deepspeed.get_accelerator().current_device_name())
    return deepspeed.initialize(model=model, optimizer=optimizer or adamw(model.parameters()), config=config)[
        0
    ]
