"""Optimizers as people publish and write them. Each name maps to its kind and to its maker."""

import prodigyopt
import schedulefree
import torch
import torch.distributed as dist
import transformers
from torch import optim

from dsdecouple.requirements import is_before
from tests.harness.models import groups_of

MERGES_ADAGRADS_GROUPS = is_before("0.20")  # The layer then refuses several.


def matrices(model):
    return [p for p in model.parameters() if len(getattr(p, "ds_shape", p.shape)) == 2 and p.requires_grad]


def vectors(model):
    return [p for p in model.parameters() if len(getattr(p, "ds_shape", p.shape)) != 2 and p.requires_grad]


class Simple(optim.Optimizer):
    """SGD with momentum, whose `direction()` subclasses change."""

    def __init__(self, params, lr=0.05, **defaults):
        super().__init__(params, {"lr": lr, **defaults})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["k"] = group.get("k", 0) + 1
            for param in group["params"]:
                if param.grad is not None:
                    state = self.state[param]
                    state["momentum"] = 0.5 * state.get("momentum", 0) + param.grad
                    param.sub_(self.direction(param, state["momentum"], group), alpha=group["lr"])

    def direction(self, param, momentum, group):
        return momentum / group["k"]


class SoftLion(Simple):
    def direction(self, param, momentum, group):
        return momentum.mul(8).tanh() + 0.1 * param


class Lamb(Simple):
    def direction(self, param, momentum, group):
        ratio = param.norm() / momentum.norm() if momentum.norm() > 0 else 1.0
        return momentum * ratio


class DecaysMatrices(Simple):
    def direction(self, param, momentum, group):
        return momentum + param * (param.ndim > 1)


class FactorsLargeTensors(Simple):
    """It is elementwise on any stand-in that is smaller than its threshold."""

    def direction(self, param, momentum, group):
        return momentum / momentum.norm() if param.numel() > 10_000 else momentum


class NormalizesLater(Simple):
    def direction(self, param, momentum, group):
        return momentum / momentum.norm() if group["k"] > 1000 else momentum


class Switching(Simple):
    def direction(self, param, momentum, group):
        return momentum / momentum.norm() if group.get("normalize") else momentum


class ByAttribute(Simple):
    def direction(self, param, momentum, group):
        return momentum * getattr(param, "lr_scale", 1.0)


class ByIdentity(Simple):
    def __init__(self, params, slow):
        super().__init__(params)
        self.slow = {id(param) for param in slow}

    def direction(self, param, momentum, group):
        return momentum * (0.1 if id(param) in self.slow else 1.0)


class ByName(Simple):
    def direction(self, param, momentum, group):
        [name] = [name for name, p in zip(group["param_names"], group["params"], strict=True) if p is param]
        return momentum * (3.0 if name.startswith("last") else 1.0)


class ByPosition(Simple):
    def direction(self, param, momentum, group):
        return momentum / next(at for at, p in enumerate(group["params"], 1) if p is param)


class TaggedMuon(Simple):
    """ZeRO-1 and 2 take a class of such a name, with such attributes, for their own."""

    def __init__(self, params):
        super().__init__(params, momentum=0.5)

    def direction(self, param, momentum, group):
        return momentum / momentum.norm(dim=0) if getattr(param, "use_muon", False) else momentum


class FlagsInState(Simple):
    def __init__(self, model):
        super().__init__(model.parameters())
        for param in model.parameters():
            self.state[param]["is_matrix"] = param.ndim == 2

    def direction(self, param, momentum, group):
        return momentum / momentum.norm() if self.state[param]["is_matrix"] else momentum


class Noisy(Simple):
    def direction(self, param, momentum, group):
        return momentum + 0.1 * torch.randn_like(param)


class CountsItself(Simple):
    def __init__(self, params):
        super().__init__(params)
        self.steps, self.rates = 0, []

    def step(self, closure=None):
        self.steps += 1
        self.rates.append(self.param_groups[0]["lr"])
        super().step()

    def direction(self, param, momentum, group):
        return momentum / momentum.norm() / self.steps


class Centralized(optim.AdamW):
    def step(self, closure=None):
        for param in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            if param.ndim > 1:
                param.grad.sub_(param.grad.mean(1, keepdim=True))
        super().step()


class Clipping(optim.SGD):
    """By the norm of all gradients, which few of them reach."""

    def step(self, closure=None):
        torch.nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 3.0)
        super().step()


class ClipsAtFirst(Simple):
    """As AdaGC does."""

    def step(self, closure=None):
        if self.param_groups[0].get("k", 0) < 100:
            torch.nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 3.0)
        super().step()


class SkipsSpikes(optim.SGD):
    def step(self, closure=None):
        grads = [p.grad for group in self.param_groups for p in group["params"] if p.grad is not None]
        if all(grad.norm() < 2.0 for grad in grads):
            super().step()


class Schedule:
    steps = 0

    def __call__(self):
        self.steps += 1
        return 1.0 if self.steps < 500 else 0.1


class CountsInAHelper(Lamb):
    def __init__(self, params):
        super().__init__(params)
        self.schedule = Schedule()

    def step(self, closure=None):
        self.factor = self.schedule()
        super().step()


class DecaysAll(Simple):
    """Also the parameters that have no gradient."""

    def step(self, closure=None):
        super().step()
        for param in (p for group in self.param_groups for p in group["params"] if self.state.get(p)):
            param.data.mul_(0.99)


class SharesTheWork(Simple):
    """As the distributed Muons do."""

    def direction(self, param, momentum, group):
        result = momentum.clone() if dist.get_rank() == 0 else torch.zeros_like(momentum)
        dist.broadcast(result, 0)
        return result


class Lookahead(optim.Optimizer):
    """It does without torch's constructor, and touches parameters that have no gradient."""

    def __init__(self, base):
        self.base, self.param_groups, self.defaults = base, base.param_groups, base.defaults
        self.state, self.steps = type(base.state)(dict), 0

    @torch.no_grad()
    def step(self, closure=None):
        params = [param for group in self.param_groups for param in group["params"] if param.requires_grad]
        for param in params:
            self.state[param].setdefault("slow", param.clone())
        self.base.step()
        self.steps += 1
        for param in params if self.steps % 2 == 0 else ():
            param.copy_(self.state[param]["slow"].lerp_(param, 0.5))

    def state_dict(self):
        return self.base.state_dict()


class Several(optim.Optimizer):
    def __init__(self, *members):
        self.members = members
        super().__init__([group for member in members for group in member.param_groups], {})

    def step(self, closure=None):
        for member in self.members:
            member.step()

    def state_dict(self):
        return {"members": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state_dict):
        for member, own in zip(self.members, state_dict["members"], strict=True):
            member.load_state_dict(own)
        self.param_groups = [group for member in self.members for group in member.param_groups]


class KeepsItsOwnLists(optim.Optimizer):
    def __init__(self, model):
        self.params = [param for param in model.parameters() if param.requires_grad]
        self.sums = [None] * len(self.params)
        super().__init__(self.params, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        for at, param in enumerate(self.params):
            if param.grad is not None:
                self.sums[at] = param.grad + (0 if self.sums[at] is None else self.sums[at])
                param.sub_(self.sums[at], alpha=0.05)


def tagged(kind, **attributes):
    def make(model):
        for param in matrices(model):
            vars(param).update(attributes)
        return kind(model.parameters())

    return make


def in_training(optimizer):
    optimizer.train()
    return optimizer


def of_groups(kind, **options):
    if issubclass(kind, optim.Adagrad) and MERGES_ADAGRADS_GROUPS:
        return lambda model: kind(model.parameters(), **options)
    return lambda model: kind(groups_of(model), **options)


def muon(model):
    return optim.Muon(matrices(model), lr=0.02)


def adamw_for_the_rest(model):
    return optim.AdamW(vectors(model), lr=0.01, eps=1e-2)


def schedule_free(model, kind=schedulefree.AdamWScheduleFree):
    return in_training(kind(groups_of(model), lr=0.05, warmup_steps=2))


adafactor = of_groups(optim.Adafactor, lr=0.1)
prodigy = of_groups(prodigyopt.Prodigy, d0=1e-2, eps=1e-2)
_ADAMS = ("Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")

ZOO = {
    **{name: ("elementwise", of_groups(getattr(optim, name), lr=0.02, eps=1e-2)) for name in _ADAMS},
    "ASGD": ("elementwise", of_groups(optim.ASGD, t0=1)),
    "Rprop": ("elementwise", of_groups(optim.Rprop)),
    "fused AdamW": ("elementwise", of_groups(optim.AdamW, lr=0.02, eps=1e-2, fused=True, amsgrad=True)),
    "schedule-free": ("elementwise", schedule_free),
    "schedule-free SGD": ("elementwise", lambda model: schedule_free(model, schedulefree.SGDScheduleFree)),
    "subclass": ("elementwise", of_groups(type("Mine", (optim.AdamW,), {}), lr=0.02, eps=1e-2)),
    "group count": ("elementwise", of_groups(Simple)),
    "Lion": ("elementwise", of_groups(SoftLion)),
    "Adafactor": ("per_tensor", adafactor),
    "transformers' Adafactor": (
        "per_tensor",
        of_groups(transformers.Adafactor, lr=0.05, relative_step=False),
    ),
    "Muon and AdamW": ("per_tensor", lambda model: Several(muon(model), adamw_for_the_rest(model))),
    "LAMB": ("per_tensor", of_groups(Lamb)),
    "by shape": ("per_tensor", of_groups(DecaysMatrices)),
    "by size": ("per_tensor", of_groups(FactorsLargeTensors)),
    "after a warm-up": ("per_tensor", of_groups(NormalizesLater)),
    "by attribute": ("per_tensor", tagged(ByAttribute, lr_scale=0.3)),
    "by identity": ("per_tensor", lambda model: ByIdentity(model.parameters(), [model.tied.bias])),
    "by name": ("per_tensor", lambda model: ByName(model.named_parameters())),
    "use_muon": ("per_tensor", tagged(TaggedMuon, use_muon=True)),
    "flags in the state": ("per_tensor", FlagsInState),
    "no gradient needed": ("per_tensor", of_groups(DecaysAll)),
    "own count": ("per_tensor", of_groups(CountsItself)),
    "centralized": ("per_tensor", of_groups(Centralized, lr=0.02, eps=1e-2)),
    "subclass of Adagrad": ("per_tensor", of_groups(type("Mine", (optim.Adagrad,), {}), eps=1e-2)),
    "Lookahead": ("per_tensor", lambda model: Lookahead(optim.SGD(groups_of(model), lr=0.05, momentum=0.5))),
    "Prodigy": ("global", prodigy),
    "by position": ("global", of_groups(ByPosition)),
    "own clip": ("global", of_groups(Clipping, lr=0.05)),
    "own clip in a warm-up": ("global", of_groups(ClipsAtFirst)),
    "own skip": ("global", of_groups(SkipsSpikes, lr=0.05)),
    "count in a helper": ("global", of_groups(CountsInAHelper)),
    "sliced Prodigy": ("global", of_groups(prodigyopt.Prodigy, d0=1e-2, eps=1e-2, slice_p=11)),
    "noise": ("global", of_groups(Noisy)),
    "collectives": ("global", of_groups(SharesTheWork)),
    "own lists": ("global", KeepsItsOwnLists),
}
ONE_OF_EACH = ["schedule-free", "Adafactor", "Prodigy"]


def make(name):
    return ZOO[name][1]


def tolerance_of(name):
    """Muon iterates in bf16. The others round a change of 1e-2 in a weight of 1, in each update."""
    return 1e-2 if "Muon" in name else 1e-4
