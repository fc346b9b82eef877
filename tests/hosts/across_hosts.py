"""Jobs of four ranks on two hosts. `make hosts` runs this file, which needs root and iproute2."""

import json

import pytest
import torch

from tests.harness.parity import assert_close
from tests.hosts import network, train


@pytest.fixture(scope="module")
def hosts():
    with network.two_hosts() as namespaces:
        yield namespaces


def run(hosts, root, *arguments, **options):
    program = [train.__file__, root / "run", "--interface", network.INTERFACE, *arguments]
    return network.launch(hosts, root, *program, **options)


def assert_as_one_process(file):
    model, optimizer, scheduler = train.make()
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    for step in range(train.STEPS):
        train.loss_of(model, step).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    ends = torch.load(file), model.state_dict()
    assert_close(*({name: end[name] - start[name] for name in start} for end in ends), 1e-4)


@pytest.mark.parametrize(("stage", "are_disks_shared"), [(3, True), (3, False), (2, False)])
def test_a_kill_during_a_save_and_a_resume(stage, are_disks_shared, hosts, tmp_path):
    arguments = ["--stage", stage, *([] if are_disks_shared else ["--on-each-node"])]
    has_passed, output = run(hosts, tmp_path, *arguments, "--kill-at", 4, are_disks_shared=are_disks_shared)
    assert not has_passed, output
    has_passed, output = run(hosts, tmp_path, *arguments, are_disks_shared=are_disks_shared)
    assert has_passed, output
    assert "Starting at step 2" in output
    assert_as_one_process(tmp_path / "disk0" / "model.pt")


def test_disks_of_their_own_are_refused_by_default(hosts, tmp_path):
    has_passed, output = run(hosts, tmp_path, are_disks_shared=False)
    assert not has_passed
    assert "is not the same folder on all machines" in output, output
    assert [*tmp_path.glob("disk*/*")] == []


def test_lockstep(hosts, tmp_path):
    has_passed, output = run(hosts, tmp_path, flag="1,lockstep")
    assert has_passed, output
    assert_as_one_process(tmp_path / "disk0" / "model.pt")


def test_the_self_check(hosts, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))
    program = ["--module", "dsdecouple", "check", tmp_path / "config.json"]
    has_passed, output = network.launch(hosts, tmp_path, *program, flag="")
    assert has_passed, output
    assert "4 ranks on cpu over gloo" in output
