"""What ZeRO-3's real weights cost: in a loop that leaves them alone, and in one that touches them."""

import contextlib
import io
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

import dsdecouple
from benchmarks import loading, measure, models
from benchmarks.measure import Contender
from dsdecouple.backend.params import as_in_stock

IDLE_HEADER = ["Work", "With empty weights, ms", "With real weights"]
USE_HEADER = ["Work", "Tensors", "Model, MB", "ms", "Collectives", "Peak memory, MB"]
RELEASING = {
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 0,
    "stage3_param_persistence_threshold": 0,
}


def idle_rows(size: str, tokens: Tensor, tensors: int, rounds: int) -> Iterator[list[str]]:
    x = torch.randn(4, 512, device=tokens.device, dtype=torch.bfloat16)
    cases = {
        "An iteration of the GPT": _iterations(models.GPT(size), lambda engine: engine(tokens)),
        f"An iteration of {tensors} small tensors": _iterations(
            models.adapters(tensors, 512), lambda engine: engine(x).float().square().mean()
        ),
        "`from_pretrained()` of a Llama of the GPT's size": _loads(size),
    }
    for name, case in cases.items():
        with case as (empty, real):
            measure.take_turns([empty, real], rounds)
        yield [name, measure.milliseconds(empty.work_times), measure.ratio(real.work_times, empty.work_times)]


@contextlib.contextmanager
def _iterations(model: torch.nn.Module, loss_of: Callable[..., Tensor]) -> Iterator[list[Contender]]:
    dsdecouple.enable("engine")
    engine, stack = models.engine_for(model, 3, "bf16", 1.0), contextlib.ExitStack()
    engine.start_phases()

    def iterate() -> None:
        engine.backward(loss_of(engine))
        engine.step()

    def make_empty() -> None:
        stack.enter_context(as_in_stock(engine.parameters()))

    yield [
        Contender("empty", make_empty, iterate, stack.close, layer=None),
        Contender("real", measure.nothing, iterate, layer=None),
    ]
    engine.destroy()


@contextlib.contextmanager
def _loads(size: str) -> Iterator[list[Contender]]:
    import transformers
    from transformers.integrations import deepspeed as integration

    transformers.logging.set_verbosity(logging.ERROR)
    transformers.logging.disable_progress_bar()
    width, depth = models.SIZES[size]
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": depth}
    config = transformers.LlamaConfig(vocab_size=models.VOCABULARY, num_attention_heads=width // 64, **shape)
    with loading.shared_folder() as folder:
        if dist.get_rank() == 0:
            transformers.LlamaForCausalLM(config).save_pretrained(folder)
        dist.barrier()
        zero3 = integration.HfDeepSpeedConfig(loading.config_for(3))  # It holds while this object lives.

        def load() -> None:
            assert hasattr(transformers.LlamaForCausalLM.from_pretrained(folder).lm_head.weight, "ds_id")

        yield [
            Contender("empty", dsdecouple.disable, load, layer=None),
            Contender("real", lambda: dsdecouple.enable("accelerate"), load, layer=None),
        ]
        del zero3
    dsdecouple.disable()


def use_rows(counts: Sequence[int], width: int, rounds: int) -> Iterator[list[str]]:
    by_count = [list(_uses(count, width, rounds)) for count in counts]
    return itertools.chain.from_iterable(zip(*by_count, strict=True))


def _uses(count: int, width: int, rounds: int) -> Iterator[list[str]]:
    dsdecouple.enable("engine")
    student, teacher = (
        models.engine_for(
            models.mlp(width, count // 2), 3, "fp32", 1.0, **RELEASING, reduce_bucket_size=width**2
        )
        for _ in range(2)
    )
    x = torch.randn(4, width, device=student.device)
    size = sum(param.ds_numel for param in student.parameters()) * 4
    student.start_phases()
    teacher.start_phases()

    def backward(penalty: Callable[[], object] = lambda: 0) -> None:
        student.backward(student(x).square().mean() + penalty())
        student.zero_grad()

    def penalize() -> None:
        backward(lambda: sum(param.square().sum() for param in student.parameters()))

    def average() -> None:
        for own, followed in zip(teacher.parameters(), student.parameters(), strict=True):
            own.data.lerp_(followed.data, 0.01)

    def save() -> None:
        if dist.get_rank() == 0:
            torch.save(student.state_dict(), _Sink())
        dist.barrier()

    works = {
        "Forward and backward": backward,
        "With a penalty": penalize,
        "An average": average,
        "A save": save,
    }
    for name, work in works.items():
        contender = Contender(name, measure.nothing, work, layer=None)
        measure.take_turns([contender], rounds)
        measure.profile_once(contender)
        on_host = size if work is save and x.is_cpu else 0  # The copy that is written.
        memory = [f"{each / 1e6:.1f}" for each in (size, contender.peak_bytes - on_host)]
        time = measure.milliseconds(contender.work_times)
        yield [name, str(count), memory[0], time, str(contender.collectives), memory[1]]
    student.destroy()
    teacher.destroy()


class _Sink(io.RawIOBase):
    def write(self, data: bytes) -> int:
        return len(data)
