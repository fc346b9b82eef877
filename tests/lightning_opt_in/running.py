"""Runs Lightning on the pool's ranks, under DeepSpeed and under DDP, which is the oracle."""

import importlib
import logging
import warnings

import deepspeed
import lightning  # noqa: F401 (before the ranks are forked, so that they need not import it)
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param
from torch.utils.data import DataLoader

import dsdecouple
from tests.harness import models
from tests.harness.parity import assert_close
from tests.harness.setups import config_for, device, tolerance_of

_FABRIC_OF = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def strategy_for(setup, package, strategy_options=None, **config):
    """`setup` is "ddp", "averaging", or one of the harness's names for a DeepSpeed configuration."""
    strategies = importlib.import_module(f"{package}.strategies")
    environments = importlib.import_module(f"{_FABRIC_OF.get(package, package)}.plugins.environments")
    for name in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=".*lightning.*")
    # This one neither launches processes nor clears the pool's variables.
    options = {"cluster_environment": environments.TorchElasticEnvironment(), **(strategy_options or {})}
    options["parallel_devices"] = [torch.device(device().type, i) for i in range(dist.get_world_size())]

    class OnOurDevice:
        """Ranks may share a GPU."""

        @property
        def root_device(self):
            return super().root_device if device().type == "cpu" else device()

    class Ddp(OnOurDevice, strategies.DDPStrategy):
        pass

    if setup == "ddp":
        return Ddp(find_unused_parameters=True, **options)

    class Averaging(Ddp):
        """DDP's result for `inputs=`, at which its own reducer waits for the gradients that were left out."""

        def configure_ddp(self):
            pass

        def post_backward(self, _loss):
            for param in self.model.parameters():
                if param.grad is not None:
                    dist.all_reduce(param.grad.div_(dist.get_world_size()))

    if setup == "averaging":
        return Averaging(**options)

    class AnyDevice(OnOurDevice, strategies.DeepSpeedStrategy):
        def setup_environment(self):
            strategies.DDPStrategy.setup_environment(self)

    config = config_for(setup, **{"gas": None, "gradient_clipping": None, **config})
    return AnyDevice(config=config, logging_level=logging.ERROR, **options)


def _placement(setup):
    precision = "bf16-mixed" if "-bf16" in setup else "16-mixed" if "-fp16" in setup else "32-true"
    return {"accelerator": device().type, "precision": precision}


def trainer_for(setup, package="lightning.pytorch", config=None, strategy_options=None, **options):
    strategy = strategy_for(setup, package, strategy_options, **(config or {}))
    trainer = importlib.import_module(package).Trainer(
        strategy=strategy,
        **{
            **_placement(setup),
            "max_epochs": 1,
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "use_distributed_sampler": False,
            "num_sanity_val_steps": 0,
            **options,
        },
    )
    # It would reset every handler afterwards, also the one by which the pool shows a hang.
    trainer._signal_connector.register_signal_handlers = lambda: None
    return trainer


def fabric_for(setup, package="lightning.fabric", precision=None, **config):
    placement = _placement(setup) | ({"precision": precision} if precision else {})
    fabric = importlib.import_module(package).Fabric(
        strategy=strategy_for(setup, package, **config), **placement
    )
    fabric.launch()
    return fabric


def rows(number):
    return models.global_batch(number).chunk(dist.get_world_size())[dist.get_rank()].to(device())


def loader(batches=4):
    return DataLoader([rows(number).cpu() for number in range(batches)], batch_size=None)


def on_rank_0(edit, *args):
    """All ranks have the same `tmp_path`."""
    dist.barrier()
    if dist.get_rank() == 0:
        edit(*args)
    dist.barrier()


def state_of(module):
    """Every parameter and buffer, whole."""
    with deepspeed.zero.GatheredParameters(list(module.parameters())):
        return {name: value.detach().float().cpu().clone() for name, value in module.state_dict().items()}


def master_state_of(module):
    """With the fp32 weights that ZeRO keeps, since 16 bits round away much of a small change."""
    state = state_of(module.to(device()))  # DeepSpeed gathers a master where its parameter is.
    for name, param in module.named_parameters(remove_duplicate=False):
        has_master = hasattr(param, "_z3_optimizer") or hasattr(param, "_hp_mapping")
        if has_master and param.requires_grad and param.dtype != torch.float32:
            state[name] = safe_get_full_fp32_param(param).detach().cpu().clone()
    return state


def assert_same_changes(actual, expected, start, setup=""):
    assert any(not torch.equal(expected[name], start[name]) for name in start)
    assert actual.keys() == expected.keys()
    for name, before in start.items():
        if torch.equal(expected[name], before):
            assert torch.equal(actual[name], before), f"{name} has moved"
    # Each part by itself, so that a small one cannot hide behind a large one.
    for part in {name.split(".")[0] for name in start}:
        names = [name for name in start if name.split(".")[0] == part]
        changes = [{name: state[name] - start[name] for name in names} for state in (actual, expected)]
        assert_close(*changes, tolerance_of(setup), f"the change of {part}")


def check_fit(make_module, setup, batches=4, config=None, oracle=None, **options):
    """Fit under DDP and DeepSpeed, and compare the weights, `global_step` and what the module has `seen`."""
    dsdecouple.enable("lightning")
    expected, actual = models.seeded(make_module), models.seeded(make_module)
    start = state_of(expected)
    ddp = trainer_for(**{"setup": "ddp", **options, **(oracle or {})})
    ddp.fit(expected, loader(batches))
    trainer = trainer_for(setup, config=config, **options)
    trainer.fit(actual, loader(batches))

    assert isinstance(trainer.model, deepspeed.DeepSpeedEngine)
    assert_same_changes(master_state_of(actual), state_of(expected), start, setup)
    assert trainer.global_step == ddp.global_step
    assert_close(actual.seen, expected.seen, tolerance_of(setup), "what the module saw")
    return trainer, actual
