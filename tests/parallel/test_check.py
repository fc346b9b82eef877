"""`dsdecouple check` on configs with more than data parallelism."""

import pytest

from dsdecouple.selfcheck import report, run
from tests.harness.setups import config_for, device
from tests.parallel import kinds

CONFIGS = {
    "tensor": {"tensor_parallel": {"autotp_size": 2, "preset_model": "llama"}},
    "expert": {"expert_parallel": {"enabled": True, "autoep_size": 2, "preset_model": "qwen3_moe"}},
    "sequence": {"sequence_parallel_size": 2, "data_parallel_size": 32},
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("kind", "setup"),
    [("tensor", "z3"), ("expert", "z2-bf16"), ("sequence", "z1")],
)
def test_each_kind(kind, setup):
    with kinds.own_groups():
        result = run.compare(config_for(setup, **CONFIGS[kind]), device())
    assert result.passed, report.as_text(result)
    assert f"{kind} parallelism over 2 ranks" in report.as_text(result)
    assert "differs" in {row.stock.result for row in result.scenarios}


@pytest.mark.parametrize("world", [1, 2])
def test_groups_that_are_larger_than_the_job(world):
    with kinds.own_groups():
        result = run.compare(config_for("z2", tensor_parallel={"autotp_size": 8}), device())
    assert result.passed, report.as_text(result)
    assert f"autotp_size is {world}, since 8 does not divide the number of ranks." in result.notes
