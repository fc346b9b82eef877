"""Fabric, against its DDP strategy."""

import gc
import warnings

import pytest
import torch
from torch import nn

import dsdecouple
from dsdecouple import DecoupleError, UnsupportedError
from dsdecouple.integrations.lightning import fp32_state_dict
from tests.harness import models
from tests.harness.parity import assert_close, assert_identical
from tests.harness.setups import STAGES, tolerance_of
from tests.lightning_opt_in.modules import error_of, sgd
from tests.lightning_opt_in.running import (
    assert_same_changes,
    fabric_for,
    master_state_of,
    on_rank_0,
    rows,
    state_of,
)

pytestmark = pytest.mark.ranks(2)


def networks():
    return nn.ModuleDict(
        {"generator": models.Net(outputs=5), "critic": models.Net(), "teacher": models.Net()}
    )


def set_up(fabric, parts):
    state = {"step": 0, "teacher": fabric.setup(parts.teacher)}
    for name in ("generator", "critic"):
        optimizer = models.sgd(parts[name])
        state[f"{name}_schedule"] = models.decaying(optimizer)
        state[name], state[f"{name}_optimizer"] = fabric.setup(parts[name], optimizer)
    return state


def train(fabric, state, steps):
    generator, critic, seen = state["generator"], state["critic"], []
    for step in range(state["step"], state["step"] + steps):
        state["critic_optimizer"].zero_grad()
        for last in (False, True):
            x = rows(2 * step + last)
            with torch.no_grad():
                target = state["teacher"](x)
            with fabric.no_backward_sync(critic, enabled=not last):
                fabric.backward((critic(x) - target - 1).square().mean() / 2, model=critic)
        seen.append(fabric.clip_gradients(critic, state["critic_optimizer"], max_norm=0.5))
        state["critic_optimizer"].step()

        loss = (critic(generator(x)) - 1).square().mean()
        fabric.backward(loss, model=generator if step % 2 else None)
        fabric.clip_gradients(generator, state["generator_optimizer"], clip_val=0.05)
        state["generator_optimizer"].step()
        if step == 1:  # The critic has a gradient from this loss too, whichever model was named.
            state["critic_optimizer"].step()
        state["generator_optimizer"].zero_grad()
        for name in ("generator", "critic"):
            state[f"{name}_schedule"].step()
        state["step"] += 1
    return seen


def check(loop, setup, make_model=networks, package="lightning.fabric", **config):
    dsdecouple.enable("lightning")
    expected, actual = models.seeded(make_model), models.seeded(make_model)
    start = state_of(expected)
    expected_result = loop(fabric_for("ddp", package), expected)
    assert_close(loop(fabric_for(setup, package, **config), actual), expected_result, tolerance_of(setup))
    assert_same_changes(master_state_of(actual), state_of(expected), start, setup)


@pytest.mark.parametrize("setup", [*STAGES, "z1-fp16"])
def test_several_setups(setup):
    check(lambda fabric, parts: train(fabric, set_up(fabric, parts), 3), setup, gas=4)


@pytest.mark.parametrize("setup", ["z0", "z3"])
def test_one_setup_with_two_optimizers_and_then_another(setup):
    def loop(fabric, net):
        vectors, matrices = ([p for p in net.parameters() if p.ndim == ndim] for ndim in (1, 2))
        model, *optimizers = fabric.setup(net, sgd(vectors), sgd(matrices, lr=0.02))
        for step in range(3):
            fabric.backward(error_of(model, rows(step)))
            optimizers[step % 2].step()
            optimizers[step % 2].zero_grad()
        model.zero_grad()
        model, optimizer = fabric.setup(net, sgd(vectors))

        def closure():
            fabric.backward(loss := error_of(model, rows(3)))
            return loss

        return optimizer.step(closure).detach()

    check(loop, setup, models.Net)


def test_a_written_threshold_applies_where_the_loop_does_not_clip():
    def loop(fabric, net):
        model, optimizer = fabric.setup(net, models.sgd(net))
        for step in range(2):
            fabric.backward(error_of(model, rows(step)))
            if step:
                fabric.clip_gradients(model, optimizer, max_norm=0.7)
            elif not hasattr(fabric.strategy, "config"):
                fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
            optimizer.zero_grad()

    check(loop, "z2", models.Net, gradient_clipping=0.1)


@pytest.mark.parametrize("setup", ["z1", "z3"])
def test_the_optimizer_from_setup_takes_a_scheduler_and_lists_the_parameters(setup):
    def loop(fabric, net):
        model, optimizer = fabric.setup(net, models.sgd(net))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=6)
        norms = []
        for step in range(2):
            fabric.backward(error_of(model, rows(step)))
            norms.append(nn.utils.clip_grad_norm_(optimizer.param_groups[1]["params"], 0.5))
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return norms

    check(loop, setup, models.Net)


def test_a_model_without_an_optimizer_gets_averaged_gradients_while_a_dropped_one_lingers():
    def loop(fabric, parts):
        lingering = fabric.setup(models.Net())
        if fabric.global_rank:
            del lingering
            gc.collect()
        state = set_up(fabric, parts)
        fabric.backward(error_of(state["teacher"], state["generator"](rows(0))))
        state["generator_optimizer"].step()
        return parts.teacher.last.weight.grad

    check(loop, "z3")


def test_the_layer_can_be_switched_off_and_on_between_updates():
    def loop(fabric, parts):
        state = set_up(fabric, parts)
        train(fabric, state, 1)
        state["critic_optimizer"].zero_grad()
        dsdecouple.disable()
        dsdecouple.enable("lightning")
        return train(fabric, state, 2)

    check(loop, "z2")


@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
def test_several_models_resume_to_the_bits_of_an_unbroken_run(setup, tmp_path):
    dsdecouple.enable("lightning")
    fabric, unbroken, resumed = fabric_for(setup), models.seeded(networks), models.seeded(networks, 1)
    state = set_up(fabric, unbroken)
    fabric.save(tmp_path, state)  # The next one replaces it.
    train(fabric, state, 1)
    fabric.save(tmp_path, state | {"note": "unasked"})
    assert_identical(
        dict(sorted(fp32_state_dict(tmp_path).items())), dict(sorted(state_of(unbroken).items()))
    )
    train(fabric, state, 2)

    state = set_up(fabric, resumed)
    assert fabric.load(tmp_path, state) == {"note": "unasked"}
    train(fabric, state, 2)
    assert_identical(state_of(resumed), state_of(unbroken))


@pytest.mark.parametrize("setup", ["z1", "z3"])
def test_a_model_loaded_without_its_optimizer_trains_from_those_weights(setup, tmp_path):
    def loop(fabric, parts):
        folder = tmp_path / type(fabric.strategy).__name__
        fabric.save(folder, set_up(fabric, models.seeded(networks, 1)))
        state = set_up(fabric, parts)
        fabric.load(folder, {"critic": state["critic"]})
        return [*train(fabric, state, 1), fabric.load(folder)["teacher"]["last.bias"]]

    check(loop, setup)


def test_one_model_is_saved_as_stock_saves_it(tmp_path):
    def state_for(seed):
        net = models.seeded(models.Net, seed)
        optimizer = models.sgd(net)
        model, optimizer, schedule = fabric.setup(net, optimizer, scheduler=models.decaying(optimizer))
        return {"model": model, "optimizer": optimizer, "lr_scheduler": schedule}

    dsdecouple.enable("lightning")
    fabric = fabric_for("z2")
    state, resumed = state_for(0), state_for(1)
    fabric.backward(error_of(state["model"], rows(0)))
    state["optimizer"].step()
    state["lr_scheduler"].step()
    fabric.save(tmp_path, state)
    assert (tmp_path / "latest").read_text() == "checkpoint"
    fabric.load(tmp_path, resumed)
    assert_identical(state_of(resumed["model"]), state_of(state["model"]))
    assert resumed["lr_scheduler"].last_epoch == 1


def test_a_load_that_cannot_finish_changes_nothing(tmp_path):
    dsdecouple.enable("lightning")
    fabric, parts = fabric_for("z1"), models.seeded(networks, 1)
    fabric.save(tmp_path, set_up(fabric, models.seeded(networks)))
    state, before = set_up(fabric, parts), state_of(parts)
    with pytest.raises(KeyError, match="has no 'other'"):
        fabric.load(tmp_path, state | {"other": 1})
    with pytest.raises(ValueError, match="'critic_optimizer'\\] is an optimizer whose model is not"):
        fabric.load(tmp_path, {key: value for key, value in state.items() if key != "critic"})
    with pytest.raises(DecoupleError, match=r"last\.bias has the shape \[1\] there and \[5\] here"):
        fabric.load(tmp_path, {"teacher": state["teacher"], "critic": state["generator"]})
    on_rank_0((tmp_path / "dsdecouple-models/2/rest.pt").unlink)
    with pytest.raises(DecoupleError, match=r"2/rest\.pt is missing"):
        fabric.load(tmp_path, state)
    assert_identical(state_of(parts), before)


@pytest.mark.parametrize(
    ("setup", "shares_optimizer", "message"),
    [("z1", True, r"earlier setup\(\) has 0\.weight too"), ("z3", False, r"0\.weight is also in a model")],
)
def test_parameters_that_two_setups_cannot_share(setup, shares_optimizer, message):
    dsdecouple.enable("lightning")
    fabric, trunk = fabric_for(setup), nn.Linear(5, 5)
    first, second = nn.Sequential(trunk, nn.Linear(5, 1)), nn.Sequential(trunk, nn.Linear(5, 1))
    fabric.setup(first, sgd(first.parameters()))
    with pytest.raises(UnsupportedError, match=message):
        fabric.setup(second, sgd((second if shares_optimizer else second[1]).parameters()))


@pytest.mark.parametrize("setup", ["z1", "z3"])
def test_an_optimizer_keeps_its_state_and_its_empty_group(setup):
    def loop(fabric, net):
        optimizer = sgd([{"params": []}, *models.groups_of(net.to(fabric.device))])
        for param in (param for param in net.parameters() if param.requires_grad):
            optimizer.state[param]["momentum_buffer"] = param.detach() * 3
        model, optimizer = fabric.setup(net, optimizer)
        optimizer.param_groups[1]["lr"] = 0.2
        fabric.backward(error_of(model, rows(0)))
        optimizer.step()

    check(loop, setup, models.Net)


def test_what_zero_cannot_do_with_an_optimizer_is_refused():
    dsdecouple.enable("lightning")
    net = models.Net()
    own = sgd(net.last.parameters())
    saved = own.state_dict()
    _, optimizer = fabric_for("z2").setup(net, own)
    with pytest.raises(UnsupportedError, match="each rank has a shard"):
        optimizer.load_state_dict(saved)


def test_load_raw(tmp_path):
    def loop(fabric, net):
        model, optimizer = fabric.setup(net, models.sgd(net))
        on_rank_0(torch.save, other, tmp_path / "weights.pt")
        fabric.load_raw(tmp_path / "weights.pt", model)
        fabric.backward(error_of(model, rows(0)))
        optimizer.step()

    other = models.seeded(models.Net, 1).state_dict()
    check(loop, "z3", models.Net)


def test_one_part_loads_the_state_dict_of_another():
    dsdecouple.enable("lightning")
    parts = nn.ModuleDict({"online": models.Net(), "target": models.Net().requires_grad_(False)})
    fabric_for("z3").setup(parts, models.sgd(parts.online))
    parts.target.load_state_dict(parts.online.state_dict())
    assert_identical(state_of(parts.target), state_of(parts.online))


@pytest.mark.parametrize(("threshold", "expected"), [(None, 1), (0, 0)])
def test_an_update_that_stock_would_have_clipped_warns(threshold, expected):
    dsdecouple.enable("lightning")
    fabric, model = fabric_for("z2", gradient_clipping=threshold), models.Net()
    model, optimizer = fabric.setup(model, models.sgd(model))
    fabric.backward(error_of(model, rows(0)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer.step()
    assert sum("would have clipped" in str(warning.message) for warning in caught) == expected
