"""An iteration of a language model under Accelerate's `mixed_precision="bf16"`: DDP, stock and the opt-in."""

import logging
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

import dsdecouple
from benchmarks import measure, models
from benchmarks.loading import config_for
from benchmarks.measure import Contender

HEADER = ["Model", "ZeRO", "Stock, ms", "Opt-in", "DDP", "Peak, MB: stock", "Opt-in", "DDP"]
CASES = {
    "bf16": (torch.bfloat16, False),
    "bf16, LoRA": (torch.bfloat16, True),
    "fp32": (torch.float32, False),
    "fp32, LoRA": (torch.float32, True),
}


def rows(size: str, tokens: Tensor, rounds: int) -> Iterator[list[str]]:
    """It needs Accelerate, transformers and PEFT."""
    logging.disable(logging.WARNING)
    for name, (dtype, has_lora) in CASES.items():
        for stage in (2, 3):
            contenders, accelerators = [], []
            for kind in ("stock", "opt-in", "DDP"):
                before = measure.tensor_bytes()
                accelerator, contender = _contender(kind, _llama(size, dtype, has_lora), stage, tokens)
                measure.count_resident([contender], before)
                contenders.append(contender)
                accelerators.append(accelerator)
            measure.take_turns(contenders, rounds)
            for contender in contenders:
                measure.profile_once(contender)
            stock, *others = (each.iteration_times for each in contenders)
            peaks = (f"{each.peak_bytes / 1e6:.0f}" for each in contenders)
            ratios = (measure.ratio(times, stock) for times in others)
            yield [name, str(stage), measure.milliseconds(stock), *ratios, *peaks]
            for accelerator in accelerators[:2]:
                accelerator.deepspeed_engine_wrapped.engine.destroy()
            del accelerator, accelerators, contender, contenders
    logging.disable(logging.NOTSET)
    dsdecouple.disable()
    _enter([{}, {}])


def _llama(size: str, dtype: torch.dtype, has_lora: bool) -> Any:
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    width, depth = models.SIZES[size]
    config = LlamaConfig(
        vocab_size=models.VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=depth,
        num_attention_heads=width // 64,
        use_cache=False,
    )
    model = LlamaForCausalLM(config).to(dtype)
    return (
        peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear")) if has_lora else model
    )


def _contender(kind: str, module: Any, stage: int, tokens: Tensor) -> tuple[Any, Contender]:
    from accelerate import Accelerator, DeepSpeedPlugin, InitProcessGroupKwargs

    dsdecouple.enable("accelerate") if kind == "opt-in" else dsdecouple.disable()
    _enter([{}, {}])
    config = config_for(stage) | {"gradient_clipping": 1.0}
    options: dict[str, Any] = {"cpu": tokens.is_cpu}
    if kind != "DDP":
        options = {"deepspeed_plugin": DeepSpeedPlugin(hf_ds_config=config)}
    with mock.patch.dict(os.environ):
        handlers = [InitProcessGroupKwargs(backend=dist.get_backend())]
        accelerator = Accelerator(mixed_precision="bf16", kwargs_handlers=handlers, **options)
        trained = [param for param in module.parameters() if param.requires_grad]
        model, optimizer = accelerator.prepare(module, models.adamw(trained))
    own = [dict(state) for state in _states()]

    def backward() -> None:
        _enter(own)
        accelerator.backward(model(input_ids=tokens, labels=tokens).loss)

    def update() -> None:
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def start() -> None:
        dsdecouple.enable("accelerate")

    return accelerator, Contender(kind, backward, update, layer=kind == "opt-in", start=start)


def _states() -> list[dict[str, Any]]:
    from accelerate.state import AcceleratorState, PartialState

    return [AcceleratorState._shared_state, PartialState._shared_state]


def _enter(own: list[dict[str, Any]]) -> None:
    """Accelerate has one state for the process, and each contender needs its own."""
    for state, values in zip(_states(), own, strict=True):
        state.clear()
        state.update(values)
