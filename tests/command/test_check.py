"""`dsdecouple check`, and the bare command."""

import json
import sys

import pytest
import torch.distributed as dist

import dsdecouple
from dsdecouple.gradients.ledger import Ledger
from dsdecouple.selfcheck import report, run
from dsdecouple.selfcheck.config_file import ConfigError, read_config
from tests.activation import processes
from tests.command.test_config_file import SAMPLE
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
    result = run.compare(config, device())
    assert result.passed, report.as_text(result)
    assert "Checked: ZeRO stage 3, bf16, offload of the optimizer." in report.as_text(result)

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

    result = run.compare(config_for("z1", tensor_parallel={"autotp_size": 4}), device())
    assert {row.layer.result for row in result.scenarios} == {"refuses"}
    assert "tensor parallelism" in report.as_text(result)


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


def test_json_under_a_launcher():
    launcher = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    result = processes.run(*launcher, "--nproc-per-node=2", "-m", "dsdecouple", "check", "--json")
    checked = json.loads(result.stdout)
    assert (checked["passed"], checked["ranks"]) == (True, 2)
    assert checked["checked"] == {"stage": 2, "precision": "fp32", "offload": []}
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
