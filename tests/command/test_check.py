"""`dsdecouple check`, and the bare command."""

import json
import sys
from datetime import timedelta

import pytest
import torch.distributed as dist

import dsdecouple
from dsdecouple.gradients.ledger import Ledger
from dsdecouple.selfcheck import report, run
from dsdecouple.selfcheck.config_file import ConfigError, read_config
from tests.activation import processes
from tests.command.test_config_file import SAMPLE
from tests.command.test_joining import expected_of_two_ranks
from tests.harness.setups import config_for, device


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "setup", ["z0", "z0-fp16", "z1-bf16-accum32", "z2-autocast16", "z3-fp16", "z2-unmanaged"]
)
def test_the_layer_matches_where_stock_does_not(setup):
    result = run.compare(config_for(setup, gradient_clipping=None), device())
    assert result.passed, report.as_text(result)
    assert max(row.layer.error for row in result.scenarios) < 0.6 * result.tolerance, report.as_text(result)
    assert any(row.stock.result != "matches" for row in result.scenarios)


@pytest.mark.ranks(2)
def test_nothing_is_written_where_the_config_says(tmp_path):
    config = read_config(SAMPLE)
    for name in ("tensorboard", "csv_monitor"):
        config[name] = {"enabled": True, "output_path": str(tmp_path / name)}
    config["flops_profiler"] = {"enabled": True, "profile_step": 1, "output_file": str(tmp_path / "flops")}
    config["wandb"] = {"enabled": True}
    config["optimizer"]["params"]["torch_adam"] = True  # With a GPU, DeepSpeed's would be compiled.
    result = run.compare(config, device())
    assert result.passed, report.as_text(result)
    assert "Checked: ZeRO stage 3, bf16, offload of the optimizer." in report.as_text(result)
    heading = report.as_text(result).splitlines()[0]
    assert f"2 ranks on {device().type}" in heading
    assert heading.endswith(f" over {dist.get_backend()}")

    config["zero_optimization"]["offload_optimizer"] = {"device": "nvme", "nvme_path": str(tmp_path / "swap")}
    result = run.compare(config, device())
    assert not result.passed
    assert "NVMe" in report.as_text(result)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.ranks(1)
def test_a_wrong_layer_a_refusal_and_a_config_that_deepspeed_rejects():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ledger, "scale", lambda *_: None)
        result = run.compare(config_for("z2"), device())
    assert not result.passed
    assert [row.name for row in result.scenarios if row.layer.result == "differs"] == ["an edited gradient"]

    result = run.compare(config_for("z1", compile={"deepcompile": True}), device())
    assert {row.layer.result for row in result.scenarios} == {"refuses"}
    with pytest.raises(ConfigError, match="stage"):
        run.compare({"zero_optimization": {"stage": 7}}, device())


@pytest.mark.ranks(2)
def test_settings_that_do_not_suit_a_tiny_model():
    config = config_for("z3-bf16", gradient_clipping=0.01, steps_per_print="inf", memory_breakdown=True)
    config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "ratio": 0.3, "pin_memory": False}
    result = run.compare(config, device())
    assert result.passed, report.as_text(result)


@pytest.mark.ranks(2)
def test_an_exception_on_one_rank_is_not_waited_out():
    def weights(engines, stock=run._weights):
        found = stock(engines)
        if dist.get_rank() == 1:
            raise KeyError("planted")
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "SCENARIOS", run.SCENARIOS[:1])
        patch.setattr(run, "_weights", weights)
        [row] = run.compare(config_for("z1"), device()).scenarios
    assert (row.layer.result, row.layer.message) == ("fails", "KeyError: 'planted'")


@pytest.mark.ranks(2)
def test_a_rank_in_a_collective_is_given_up_on_without_another_backend():
    def weights(_):
        if dist.get_rank() == 1:
            raise KeyError("planted")
        dist.barrier()

    def new_group(*args, stock=dist.new_group, **kwargs):
        assert "backend" not in kwargs
        return stock(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run, "_PATIENCE", timedelta(seconds=0.2))
        patch.setattr(run, "_weights", weights)
        patch.setattr(dist, "new_group", new_group)
        with pytest.raises(report.RankError, match=["another rank is stuck", "planted"][dist.get_rank()]):
            run.compare(config_for("z1"), device())
    if dist.get_rank() == 1:
        dist.barrier()


@pytest.mark.ranks(2)
def test_an_engine_that_one_rank_cannot_make_stops_all():
    def engine(trial, scenario, seed, stock=run._Trial._engine):
        made = stock(trial, scenario, seed)
        if dist.get_rank() == 1:
            raise ConfigError("no compiler")
        return made

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run._Trial, "_engine", engine)
        with pytest.raises(ConfigError, match="no compiler"):
            run.compare(config_for("z1"), device())


def test_json_under_a_launcher():
    launcher = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    result = processes.run(*launcher, "--nproc-per-node=2", "-m", "dsdecouple", "check", "--json")
    checked = json.loads(result.stdout)
    assert (checked["passed"], checked["ranks"]) == (True, 2)
    assert (checked["device"], checked["backend"]) == expected_of_two_ranks()
    assert checked["checked"] == {"stage": 2, "precision": "fp32", "offload": [], "parallel": {}}
    assert {row["stock"]["result"] for row in checked["scenarios"]} >= {"matches", "differs"}


def test_the_status():
    output = processes.run(sys.executable, "-m", "dsdecouple", DSDECOUPLE="isolate").stdout
    assert output.startswith("dsdecouple")
    for text in (
        dsdecouple.status().versions["deepspeed"],
        "Opt-ins: isolate\n",
        "DeepSpeedEngine.optimizer_step",
    ):
        assert text in output
