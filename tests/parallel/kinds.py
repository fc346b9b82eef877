"""Tiny language models under Ulysses, AutoEP and AutoTP, over pairs of ranks, and in one process."""

import contextlib
import copy
from unittest import mock

import deepspeed
import torch
import torch.distributed as dist
import transformers
from deepspeed.module_inject import layers
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.runtime.sequence_parallel import parallel_state_sp, ulysses_sp
from deepspeed.runtime.tensor_parallel import init_utils
from deepspeed.utils import groups
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from dsdecouple.state import registry
from tests.harness import models
from tests.harness.parity import assert_close, weights_of
from tests.harness.reference import Reference
from tests.harness.setups import config_for, device

VOCABULARY, ROWS, LENGTH = 20, 4, 8
SHAPE = {"hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 4}
SHAPE |= {"num_key_value_heads": 2, "vocab_size": VOCABULARY, "use_cache": False, "initializer_range": 0.2}


@contextlib.contextmanager
def own_groups():
    """DeepSpeed keeps its process groups in globals, and the ranks outlive a test."""
    with contextlib.ExitStack() as stack:
        for module in (groups, parallel_state_sp, layers, init_utils):
            stack.enter_context(mock.patch.dict(vars(module)))
        for name in [name for name, value in vars(groups).items() if name.isupper() and type(value) is dict]:
            setattr(groups, name, {})
        stack.enter_context(mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping))
        stack.enter_context(mock.patch.dict(ALL_ATTENTION_FUNCTIONS._global_mapping))
        yield
        for controller in registry.controllers():
            controller.engine.destroy()


def tokens(number):
    generator = torch.Generator().manual_seed(number)
    return torch.randint(VOCABULARY, (ROWS, LENGTH + 1), generator=generator).to(device())


class Kind:
    """One kind of parallelism, whose groups have two ranks."""

    config = {}  # noqa: RUF012
    sharing_a_batch = 2

    def model(self):
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE))

    def mpu(self, model):
        return None

    def given(self, optimizer, model, setup):
        return optimizer(model)

    def engine(self, setup, optimizer=models.sgd, seed=0, prepare=lambda model: None, **config):
        model = models.seeded(self.model, seed).to(device())
        prepare(model)
        config = config_for(setup, **copy.deepcopy(self.config) | config)
        return deepspeed.initialize(
            model=model, optimizer=self.given(optimizer, model, setup), config=config, mpu=self.mpu(model)
        )[0]

    def reference(self, setup, optimizer=models.sgd, prepare=lambda model: None, **config):
        model = models.seeded(self.model).to(device())
        prepare(model)
        return Reference(model, optimizer(model), None, config_for(setup, **config))

    def rows(self, number):
        return tokens(number).chunk(dist.get_world_size() // self.sharing_a_batch)[
            dist.get_rank() // self.sharing_a_batch
        ]

    def columns(self):
        return torch.arange(LENGTH, device=device())

    def loss(self, engine, number):
        is_whole = isinstance(engine, Reference)
        rows = tokens(number) if is_whole else self.rows(number)
        columns = torch.arange(LENGTH, device=device()) if is_whole else self.columns()
        logits = engine(input_ids=rows[:, columns], position_ids=columns.repeat(len(rows), 1)).logits
        total = torch.nn.functional.cross_entropy(logits.float().mT, rows[:, columns + 1], reduction="sum")
        return total / (len(rows) * LENGTH)

    def own_part(self, wholes, name, shape):
        """What this rank has under this name, of one process's tensors."""
        return wholes[name]

    def assert_parts(self, actual, wholes, tolerance):
        expected = {name: self.own_part(wholes, name, value.shape) for name, value in actual.items()}
        assert_close(actual, expected, tolerance)

    def assert_changes(self, weights, reference, tolerance):
        start, end = dict(models.seeded(self.model).named_parameters()), weights_of(reference)
        changes = {name: own - self.own_part(start, name, own.shape) for name, own in weights.items()}
        self.assert_parts(changes, {name: end[name] - start[name] for name in start}, tolerance)


class Ulysses(Kind):
    def mpu(self, model):
        if parallel_state_sp._SEQUENCE_PARALLEL_GROUP is None:
            rows = ROWS * 2 // dist.get_world_size()
            ulysses_sp.UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, rows)
        return parallel_state_sp

    def columns(self):
        return super().columns().chunk(2)[dist.get_rank() % 2]


class AutoTP(Kind):
    config = {"tensor_parallel": {"autotp_size": 2}}  # noqa: RUF012

    def own_part(self, wholes, name, shape):
        whole = wholes[name]
        for dim, size in enumerate(shape):
            whole = whole if size == whole.shape[dim] else whole.chunk(2, dim)[dist.get_rank() % 2]
        return whole


class WithHeadNorms(AutoTP):
    """Its norms of the queries and keys stay whole, and each rank has a part of their gradient."""

    def model(self):
        return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**SHAPE, head_dim=4))


class AutoEP(Kind):
    options = {"enabled": True, "autoep_size": 2, "preset_model": "mixtral", "use_grouped_mm": False}  # noqa: RUF012
    config = {"expert_parallel": options}  # noqa: RUF012
    sharing_a_batch = 1

    def __init__(self, chosen=2):
        self.chosen = chosen

    def model(self):
        experts = {
            "num_local_experts": 4,
            "num_experts_per_tok": self.chosen,
            "experts_implementation": "eager",
        }
        return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SHAPE, **experts))

    def given(self, optimizer, model, setup):
        """ZeRO-1 and 2 want the experts, which do not exist yet, in groups of their own."""

        def make(_params):
            made = optimizer(model)
            named = [group | {"name": str(at)} for at, group in enumerate(made.param_groups)]
            made.param_groups = split_params_into_different_moe_groups_for_optimizer(named)
            return made

        return make if setup[1] in "12" else optimizer(model)

    def own_part(self, wholes, name, shape):
        prefix, _, last = name.rpartition(".")
        if last not in ("w1", "w2", "w3"):
            return wholes[name.replace("router.", "")]
        gate, up = wholes[f"{prefix}.gate_up_proj"].chunk(2, 1)
        return {"w1": gate, "w2": wholes[f"{prefix}.down_proj"], "w3": up}[last].chunk(2)[dist.get_rank() % 2]


def named(name, setup=""):
    """In 16 bits every expert gets every token, since the rounding would change the routes."""
    if name == "AutoEP":
        return AutoEP(4 if "16" in setup else 2)
    return {"Ulysses": Ulysses, "AutoTP": AutoTP, "head norms": WithHeadNorms}[name]()


NAMES = ["Ulysses", "AutoEP", "AutoTP"]
