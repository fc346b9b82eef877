"""What the layer cannot make right beyond data parallelism is refused by name."""

from functools import partial
from unittest import mock

import peft
import pytest
import torch.distributed as dist

import dsdecouple
from dsdecouple import DecoupleError, UnsupportedError
from dsdecouple.errors import RankMismatchError
from dsdecouple.requirements import is_before
from tests.harness import models
from tests.lightning_opt_in import running
from tests.parallel import kinds
from tests.parallel.test_engine import train


@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
@pytest.mark.ranks(4)
def test_ranks_of_a_tensor_parallel_group_with_different_seeds(setup):
    with kinds.own_groups(), pytest.raises(RankMismatchError, match="same seed"):
        kinds.AutoTP().engine(setup, seed=dist.get_rank()).start_phases()


@pytest.mark.parametrize("setup", ["z2", "z3"])
@pytest.mark.parametrize("name", ["AutoEP", "AutoTP"])
@pytest.mark.parametrize("what", ["grad", "data"])
@pytest.mark.ranks(4)
def test_an_edit_on_one_rank(what, name, setup):
    kind = kinds.named(name)
    with kinds.own_groups():
        engine = kind.engine(setup)
        engine.start_phases()
        engine.backward(kind.loss(engine, 0))
        engine.accumulation_boundary()
        split = list(engine.module.model.layers[0].mlp.parameters())[-1]
        getattr(split, what).mul_(2 if dist.get_rank() == 3 else 3)
        with pytest.raises(RankMismatchError, match="mlp"):
            engine.optimizer_step()


@pytest.mark.parametrize("setup", ["z1", "z2", "z3"])
@pytest.mark.parametrize("name", ["AutoEP", "AutoTP"])
@pytest.mark.ranks(4)
def test_a_clip_by_a_norm_of_this_ranks_parts(name, setup):
    kind = kinds.named(name)
    with kinds.own_groups():
        engine = kind.engine(setup)
        engine.start_phases()
        engine.backward(kind.loss(engine, 0))
        engine.accumulation_boundary()
        norm = sum(param.grad.square().sum() for param in engine.parameters()).sqrt().item()
        for param in engine.parameters():
            param.grad.div_(norm)
        with pytest.raises(RankMismatchError, match="norm summed by hand"):
            engine.optimizer_step()


@pytest.mark.ranks(2)
def test_an_edit_of_a_whole_weight_on_one_rank_of_a_tensor_parallel_group():
    with kinds.own_groups():
        engine = kinds.AutoTP().engine("z2")
        engine.start_phases()
        engine.module.model.norm.weight.data.add_(dist.get_rank())
        with pytest.raises(RankMismatchError, match=r"model\.norm"):
            train(kinds.AutoTP(), engine, [0])


@pytest.mark.ranks(2)
def test_more_tensor_parallel_ranks_than_key_and_value_heads():
    with kinds.own_groups(), mock.patch.dict(kinds.SHAPE, num_key_value_heads=1):
        engine = kinds.AutoTP().engine("z2")
        with pytest.raises(UnsupportedError, match="an empty slice"):
            engine.start_phases()


@pytest.mark.ranks(2)
def test_lora_under_autotp():
    dsdecouple.enable("phases")
    adapt = partial(peft.inject_adapter_in_model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    with kinds.own_groups(), pytest.raises(UnsupportedError, match=r"AutoTP .* has dropped .*lora_A"):
        kinds.AutoTP().engine("z0", lambda model: models.sgd(model.lm_head), prepare=adapt)


@pytest.mark.ranks(4)
def test_autoep_and_autotp_at_once():
    with kinds.own_groups(), pytest.raises(UnsupportedError, match="more than one of sequence, expert and"):
        kinds.AutoEP().engine("z0", **kinds.AutoTP.config).start_phases()


@pytest.mark.ranks(4)
def test_ulysses_on_zero3_of_an_old_release():
    with kinds.own_groups():
        engine = kinds.Ulysses().engine("z3")
        if is_before("0.20.2"):
            with pytest.raises(UnsupportedError, match="sequence parallelism on ZeRO-3"):
                engine.start_phases()
        else:
            assert train(kinds.Ulysses(), engine, [0])[0][1]


def save(name, setup, folder):
    kind = kinds.named(name)
    with kinds.own_groups():
        engine = kind.engine(setup, models.adamw)
        train(kind, engine, range(2))
        engine.save_checkpoint(folder)


def load(name, setup, folder, text, config):
    with kinds.own_groups(), pytest.raises(DecoupleError, match=text):
        kinds.named(name).engine(setup, models.adamw, **config).load_checkpoint(folder)


@pytest.mark.parametrize("setup", ["z2", "z3"])
@pytest.mark.parametrize(
    ("name", "config", "text"),
    [
        ("AutoEP", {}, "only on as many ranks as have saved it, which were 4"),
        ("AutoTP", {}, "only on as many ranks as have saved it, which were 4"),
        ("AutoTP", {"tensor_parallel": None}, "in 2 tensor-parallel slices, and this engine in 1"),
    ],
)
def test_a_checkpoint_of_another_layout(name, config, text, setup, on_ranks, tmp_path):
    on_ranks(4, save, name=name, setup=setup, folder=tmp_path)
    on_ranks(2, load, name=name, setup=setup, folder=tmp_path, text=text, config=config)


@pytest.mark.ranks(4)
def test_lightning():
    dsdecouple.enable("lightning")
    model = kinds.AutoTP().model()
    with (
        kinds.own_groups(),
        pytest.raises(UnsupportedError, match="lightning opt-in does not support AutoTP"),
    ):
        running.fabric_for("z2", **kinds.AutoTP.config).setup(model, models.sgd(model))
