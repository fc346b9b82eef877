"""What the probe costs on large models, and what it still notices there."""

import pytest
import torch

from dsdecouple.optimizers import kinds
from dsdecouple.optimizers.groups import Groups
from tests.optimizers import zoo

CPU = torch.device("cpu")


def tensors(count):
    return [torch.nn.Parameter(torch.ones([3, 2][: 1 + number % 2])) for number in range(count)]


def group_each(params):
    return [{"params": [param], "lr": 0.02 + at / 1e4} for at, param in enumerate(params)]


def kind_of(optimizer):
    groups = Groups(optimizer, [list(group["params"]) for group in optimizer.param_groups])
    return kinds.probed(groups, [param for own in groups.params for param in own], CPU, CPU).kind.value


@pytest.mark.parametrize(("base", "kind"), [(zoo.Simple, "elementwise"), (zoo.Lamb, "per_tensor")])
@pytest.mark.parametrize("grouped", [group_each, list])
def test_the_work_for_each_further_tensor_is_small_and_constant(base, kind, grouped):
    def work(count):
        calls = []

        class Counted(base):
            def step(self, closure=None):
                calls.append(sum(len(group["params"]) for group in self.param_groups))
                super().step()

        assert kind_of(Counted(grouped(tensors(count)))) == kind
        return len(calls), sum(calls)

    (few_calls, few_updates), (calls, updates) = work(70), work(140)
    assert max(few_calls, calls) < 130  # Each goes through all groups.
    assert updates - few_updates <= 70 * (3 + 2 * 4)  # Three steps whole, and four as two shards.


class SlowsOneLater(zoo.ByIdentity):
    def direction(self, param, momentum, group):
        return super().direction(param, momentum, group) if group["k"] > 1000 else momentum


class Paired(zoo.Simple):
    """As the optimizers that precondition one of LoRA's factors with the other."""

    def __init__(self, params, one, other):
        super().__init__(params)
        self.one, self.other = one, other

    def direction(self, param, momentum, group):
        is_paired = param is self.one and self.other.grad is not None
        return momentum * (1 + self.other.grad.norm()) if is_paired else momentum


def tagged(params):
    params[97].lr_scale = 0.5
    return zoo.ByAttribute(params)


def switched(params):
    groups = group_each(params)
    groups[97]["normalize"] = 1.0
    return zoo.Switching(groups)


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (tagged, "per_tensor"),
        (switched, "per_tensor"),
        (lambda params: SlowsOneLater(params, [params[97]]), "per_tensor"),
        *((lambda own, at=at: Paired(own, own[97], own[at]), "global") for at in (96, 89, 33)),
    ],
)
def test_one_odd_tensor_among_many_is_noticed(make, kind):
    assert kind_of(make(tensors(100))) == kind


class ClipsSomeGroups(torch.optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            if group["params"] and group.get("max_norm"):
                torch.nn.utils.clip_grad_norm_(group["params"], group["max_norm"])
        super().step()


@pytest.mark.parametrize("others", [{}, {"max_norm": 0.0}, {"max_norm": float("inf")}])
def test_a_clip_of_the_last_few_tensors_is_noticed(others):
    *body, one, other = tensors(86)
    groups = [{"params": body, **others}, {"params": [one, other], "max_norm": 0.5}]
    assert kind_of(ClipsSomeGroups(groups, lr=0.01)) == "global"
