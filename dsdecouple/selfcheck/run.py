"""Runs each scenario in plain PyTorch, in stock DeepSpeed and with the layer."""

import copy
import dataclasses
import logging
import math
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.utils import configure_moe_param_groups
from torch import Tensor, nn

import dsdecouple
from dsdecouple.backend import parallelism
from dsdecouple.selfcheck.config_file import Config, ConfigError
from dsdecouple.selfcheck.fitting import ADAM, ROWS, Fitted, fit, take_any_optimizer
from dsdecouple.selfcheck.joining import TIMEOUT, join_ranks
from dsdecouple.selfcheck.meeting import meet
from dsdecouple.selfcheck.models import WIDTH, model_for, own_parts
from dsdecouple.selfcheck.plain import PlainEngine
from dsdecouple.selfcheck.report import Outcome, RankError, Result, Row, Setup, one_line
from dsdecouple.selfcheck.scenarios import SCENARIOS, Loop, Scenario

_PATIENCE = timedelta(seconds=20)
_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def run_check(config: Config) -> Result:
    dsdecouple.enable("engine")  # Raises under the kill switch.
    logging.getLogger("dsdecouple").setLevel(logging.ERROR)  # It would name each scenario's optimizer.
    device, notes = join_ranks()
    torch.set_float32_matmul_precision("highest")  # NVIDIA's containers turn on TF32, which keeps 10 bits.
    result = compare(config, device)
    dist.destroy_process_group()  # Not after an error, when it could wait for a rank that is stuck.
    return dataclasses.replace(result, notes=notes + result.notes)


def compare(config: Config, device: torch.device) -> Result:
    fitted = fit(config, ranks=dist.get_world_size(), on_cpu=device.type == "cpu")
    trial = _Trial(fitted, device)
    refusal = Outcome("refuses", message=f"The phases do not support {fitted.refused}.")
    rows = [
        Row(scenario.name, Outcome("not run"), refusal) if fitted.refused else trial.compare(scenario)
        for scenario in SCENARIOS
        if scenario.optimizer is None or not fitted.splits_weights
    ]
    return Result(
        passed=all(row.layer.result == "matches" for row in rows),
        device=device.type,
        device_name=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        backend=str(dist.get_backend()),
        ranks=dist.get_world_size(),
        checked=trial.setup,
        tolerance=trial.tolerance,
        versions=dsdecouple.status().versions,
        notes=fitted.notes,
        scenarios=rows,
    )


class _Trial:
    def __init__(self, fitted: Fitted, device: torch.device) -> None:
        self._fitted = fitted
        self._device = device
        self.tolerance = 1e-4
        self.setup: Setup | None = None

    def compare(self, scenario: Scenario) -> Row:
        dsdecouple.disable()
        stock = self._outcome(scenario, scenario.in_stock)
        dsdecouple.enable("engine")
        return Row(scenario.name, stock, self._outcome(scenario, scenario.with_phases))

    def _outcome(self, scenario: Scenario, run: Callable[[Loop], None]) -> Outcome:
        engines = self._engines(scenario)
        failure = None
        try:
            self.tolerance, self.setup = _tolerance(engines[0]), _setup(engines[0])
            dtype = engines[0].get_data_types()[0]
            rank, ranks = dist.get_rank(engines[0].seq_data_parallel_group), engines[0].seq_dp_world_size
            run(self._loop(engines, lambda number: self._batch(number).chunk(ranks)[rank].to(dtype)))
            actual = _weights(engines)
        except dsdecouple.UnsupportedError as error:
            failure = Outcome("refuses", message=str(error))
        except Exception as error:  # Stock does fail in some scenarios, and that is a result.
            failure = Outcome("fails", message=one_line(error))
        failure = _on_any_rank(failure, _PATIENCE)
        for engine in engines:
            engine.destroy()
        if failure is not None:
            return failure

        plain = [self._plain_engine(scenario, seed) for seed in range(scenario.engines)]
        start = _parts(engines, plain)
        loop = self._loop(plain, self._batch)
        loop.loss_factor = ranks / parallelism.divisor(engines[0])
        scenario.with_phases(loop)
        expected = _parts(engines, plain)
        distance = ((actual - expected).norm() / (expected - start).norm()).nan_to_num(math.inf, math.inf)
        distance = distance.to(self._device)
        dist.all_reduce(distance, op=dist.ReduceOp.MAX)
        worst = distance.item()
        return Outcome(
            "matches" if worst <= self.tolerance else "differs", worst if worst < math.inf else None
        )

    def _engines(self, scenario: Scenario) -> list[Any]:
        """Make a scenario's engines, and raise on every rank if one fails.

        An op may take minutes to compile on one node, or fail to.
        """
        failure = None
        try:
            engines = [self._engine(scenario, seed) for seed in range(scenario.engines)]
        except ConfigError as error:
            failure = Outcome("fails", message=str(error))
        if failure := _on_any_rank(failure, _PATIENCE if failure else TIMEOUT):
            raise ConfigError(failure.message)
        return engines

    def _loop(self, engines: list[Any], batch: Callable[[int], Tensor]) -> Loop:
        return Loop(engines, batch, self._fitted.window, self._fitted.threshold)

    def _batch(self, number: int) -> Tensor:
        replicas = dist.get_world_size() // self._fitted.config.get("tensor_parallel", {}).get(
            "autotp_size", 1
        )
        rows = torch.randn(ROWS * replicas, WIDTH, generator=torch.Generator().manual_seed(number))
        return rows.bfloat16().float().to(self._device)

    def _model(self, seed: int) -> nn.Module:
        return model_for(self._fitted.config, seed).to(self._device)

    def _engine(self, scenario: Scenario, seed: int) -> Any:
        model, config = self._model(seed), copy.deepcopy(self._fitted.config)
        if scenario.optimizer is not None:
            take_any_optimizer(config)
            (config.get("zero_optimization", {}).get("offload_optimizer") or {}).pop("ratio", None)
        optimizer: Any = None
        if "expert_parallel" in config and "optimizer" not in config:  # The experts do not exist yet.
            optimizer = _adamw_with_experts
        elif "optimizer" not in config:
            optimizer = _optimizer(scenario, model)
        try:
            engine, *_ = deepspeed.initialize(
                model=model, optimizer=optimizer, lr_scheduler=_decay, config=config
            )
        except dsdecouple.DecoupleError:
            raise
        except Exception as error:
            raise ConfigError(f"DeepSpeed cannot make an engine from it here: {one_line(error)}") from error
        return engine

    def _plain_engine(self, scenario: Scenario, seed: int) -> PlainEngine:
        model = self._model(seed)
        optimizer = _optimizer(scenario, model)
        steps, window = self._fitted.accumulation_steps, self._fitted.window
        return PlainEngine(model, optimizer, _decay(optimizer), steps, window)


def _on_any_rank(failure: Outcome | None, patience: timedelta) -> Outcome | None:
    """The first failure among the ranks, or None.

    It goes through the store: if only some ranks have failed, the others may be waiting in a collective.
    """
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    try:
        failures = meet(store, rank, dist.get_world_size(), failure and dataclasses.asdict(failure), patience)
    except RuntimeError as error:
        cause = "another rank is stuck" if failure is None else failure.message
        raise RankError(f"Rank {rank} has lost step with the others: {cause}") from error
    return next((Outcome(**each) for each in failures if each), None)


def _optimizer(scenario: Scenario, model: nn.Module) -> torch.optim.Optimizer:
    if scenario.optimizer is not None:
        return scenario.optimizer(model.parameters())
    settings: dict[str, Any] = ADAM
    return torch.optim.AdamW(model.parameters(), **settings)


def _adamw_with_experts(params: list[nn.Parameter]) -> torch.optim.Optimizer:
    settings: dict[str, Any] = ADAM
    return torch.optim.AdamW(configure_moe_param_groups(params), **settings)


def _decay(optimizer: torch.optim.Optimizer) -> Any:
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)


def _weights(engines: list[Any]) -> Tensor:
    """All of the engines' weights as one flat fp32 tensor.

    It is on the host, so that a device's queued work ends, or fails, within its own scenario.
    """
    weights = []
    for param in (param for engine in engines for param in engine.module.parameters()):
        with deepspeed.zero.GatheredParameters(param):  # One at a time, since experts have other groups.
            weights.append(param.detach().flatten().to("cpu", torch.float32, copy=True))
    return torch.cat(weights)


def _parts(engines: list[Any], plain: list[PlainEngine]) -> Tensor:
    """What `_weights()` would give if the engines had the weights of plain PyTorch."""
    parts = (part for pair in zip(engines, plain, strict=True) for part in own_parts(pair[0], pair[1].module))
    return torch.cat([part.detach().flatten().cpu() for part in parts])


def _setup(engine: Any) -> Setup:
    stage, precision = int(engine.zero_optimization_stage()), _NAMES[engine.get_data_types()[0]]
    if engine.torch_autocast_enabled():
        precision += f" with autocast to {_NAMES[engine.torch_autocast_dtype()]}"
    # DeepSpeed ignores an offload that the stage has no use for.
    offloads = [
        ("optimizer", engine.zero_offload_optimizer(), 1),
        ("parameters", engine.zero_offload_param(), 3),
    ]
    active = [name for name, each, since in offloads if stage >= since and each and each.device != "none"]
    sizes = {
        "sequence": engine.sequence_parallel_size,
        "expert": max(map(dist.get_world_size, engine.expert_parallel_group.values()), default=1)
        if engine.has_moe_layers
        else 1,
        "tensor": engine.mp_world_size,
    }
    return Setup(stage, precision, active, {kind: size for kind, size in sizes.items() if size > 1})


def _tolerance(engine: Any) -> float:
    """The relative error to allow, by the least precise dtype that a gradient passes through."""
    dtypes = {*engine.get_data_types(), engine.communication_data_type}
    if engine.torch_autocast_enabled():
        dtypes.add(engine.torch_autocast_dtype())
    return 4e-2 if torch.bfloat16 in dtypes else 1e-2 if torch.float16 in dtypes else 1e-4
