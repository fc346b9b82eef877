"""`prepare()`: any number of models, optimizers and schedulers, in any number of calls.

Stock's makes one engine from one of each, so it is called once for each model.
"""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils.deepspeed import (
    DeepSpeedEngineWrapper,
    DeepSpeedOptimizerWrapper,
    DummyOptim,
    DummyScheduler,
)
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dsdecouple.backend.lifetime import is_destroyed, is_engine, module_of, reinitializing
from dsdecouple.engine.precision import log_extra_memory
from dsdecouple.integrations.accelerate import (
    configs,
    optimizer,
    pairing,
    precision,
    schedulers,
    tensor_backward,
    unprepared,
)
from dsdecouple.integrations.accelerate.optimizer import PhasedOptimizer
from dsdecouple.integrations.accelerate.prepared import Prepared, models_of
from dsdecouple.integrations.core import outside
from dsdecouple.integrations.core.model import destroy
from dsdecouple.integrations.core.skeletons import MONITORS
from dsdecouple.integrations.core.user_optimizer import UserOptimizer, check_is_unused
from dsdecouple.optimizers.parts import Part, split
from dsdecouple.overrides import Stock, added, overridden
from dsdecouple.state.skeletons import Skeleton


def prepare(stock: Stock, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if not args or kwargs.get("device_placement") is not None:
        return stock(*args, **kwargs)
    results = _Call(stock, accelerator, args).run()
    return results if len(results) > 1 else results[0]


def prepare_one(_stock: Stock, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """Send `prepare_optimizer()` and `prepare_scheduler()`, which know nothing of engines, to `prepare()`."""
    return accelerator.prepare(args[0] if args else kwargs.get("optimizer", kwargs.get("scheduler")))


def prepare_model(stock: Stock, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run stock's `prepare_model()`, and refuse to step the model until it has an engine.

    This makes no engine, so nothing would average the model's gradients.
    """
    outside.check_model(args[0] if args else kwargs["model"])
    with overridden(accelerator, native_amp=accelerator.native_amp or precision.is_mixed(accelerator)):
        model = stock(*args, **kwargs)
    unprepared.watch(accelerator)
    return model


@dataclass(eq=False)
class _Training:
    """An optimizer that has no engine yet, and what goes with it."""

    source: Any
    params: list[Tensor]
    wrapper: PhasedOptimizer | None = None
    modules: list[nn.Module] = field(default_factory=list)
    scheduler: Any = None
    """The scheduler that the engine is to own, if any."""
    parts: list[Part] = field(default_factory=list)
    joins: bool = False
    """Whether its model already has another optimizer."""
    models: list[Prepared] = field(default_factory=list)
    engines: list[Any] = field(default_factory=list)


class _Call:
    """One call of `prepare()`. It checks all that it can before it makes the first engine."""

    def __init__(self, stock: Stock, accelerator: Any, args: tuple[Any, ...]) -> None:
        self._stock, self._accelerator, self._args = stock, accelerator, args
        self._config = accelerator.deepspeed_plugin.deepspeed_config
        self._results: dict[int, Any] = {}
        unique = list({id(item): item for item in args}.values())
        self._loaders = [item for item in unique if isinstance(item, DataLoader)]
        self._schedulers = [item for item in unique if schedulers.is_scheduler(item)]
        self._optimizers = [item for item in unique if isinstance(item, Optimizer | DummyOptim)]
        self._models = [item for item in unique if isinstance(item, nn.Module)]

        returning = [item for item in self._models if Prepared.find(item)]
        for item in self._optimizers:
            returning += [model.front for model in getattr(item, "models", ())]
        self._engines: dict[nn.Module, Any] = {
            module_of(model): model for model in [*accelerator._models, *returning] if is_engine(model)
        }
        self._new = [module for module in map(module_of, self._models) if module not in self._engines]

    def run(self) -> tuple[Any, ...]:
        accelerator = self._accelerator
        trainings = self._plan()
        _extend(accelerator._models, list(self._engines.values()))
        training_of = {module: each for each in trainings if not each.joins for module in each.modules}
        for module in [*self._engines, *self._new]:
            if module in training_of or module in self._new:
                self._make_engine(module, training_of.get(module))
        for training in trainings:
            if training.joins:
                self._join(training)
        if self._loaders:
            with configs.own_config(accelerator, self._loaders, None, None):
                self._call_stock()

        for training in trainings:
            self._wrap_optimizer(training)
        _extend(accelerator._optimizers, [self._results.get(id(item), item) for item in self._optimizers])
        for scheduler in self._schedulers:
            if id(scheduler) not in self._results:
                self._results[id(scheduler)] = schedulers.wrap(accelerator, scheduler)
        _extend(accelerator._schedulers, [self._results[id(item)] for item in self._schedulers])
        self._results.update({id(model): self._engines[module_of(model)] for model in self._models})

        _point_stock_at_an_engine(accelerator)
        unprepared.watch(accelerator)
        for training in trainings:
            for model in () if training.joins else training.models:
                tensor_backward.switch_on()
                model.announce(accelerator)
        # A model with neither may yet get its optimizer, or logs this at its first forward.
        settled = [
            model.module for model in models_of(accelerator) if trainings or not _can_train(model.module)
        ]
        log_extra_memory(param for module in settled for param in module.parameters())
        return tuple(self._results.get(id(item), item) for item in self._args)

    def _plan(self) -> list[_Training]:
        for module in self._new:
            outside.check_model(module)
        known = optimizer.of(self._accelerator)
        trainings = [_Training(each.source, each.params, each) for each in known if not each.models]
        for item in self._optimizers:
            earlier = next((each for each in known if each.source is item), None)
            if earlier is not None:
                self._results[id(item)] = earlier
            elif not isinstance(item, AcceleratedOptimizer):
                check_is_unused(item)
                trainings.append(_Training(item, pairing.params_of(item)))
            elif any(is_destroyed(model.front) for model in getattr(item, "models", ())):
                raise Prepared.refusal(
                    "This optimizer's state went with its engine, which free_memory() has destroyed. Make a "
                    "new optimizer."
                )

        modules = [*self._engines, *self._new]
        taken = {model.module: set[Tensor](model.trained()) for each in known for model in each.models}
        for training in trainings:
            training.modules = pairing.models_of(training.params, modules)
            if not training.params and len(self._new) == 1:  # DummyOptim(None) stands for them all.
                training.modules = self._new
            for module in training.modules:
                if module in taken:
                    pairing.check_can_join(
                        training.params or list(module.parameters()), module, taken[module]
                    )
                    training.joins = True
                taken.setdefault(module, set()).update(training.params or module.parameters())
            self._check_is_configured(training)
            self._find_scheduler(training, alone=len(trainings) == 1)
            self._check(training)
            if len(training.modules) > 1:
                training.parts = split(training.source, training.modules, self._accelerator.device)
        return trainings

    def _check_is_configured(self, training: _Training) -> None:
        if isinstance(training.source, DummyOptim) and "optimizer" not in self._config:
            raise ValueError(
                'A DummyOptim stands for the "optimizer" of the DeepSpeed config, and this config has none. '
                "Pass a torch optimizer in its place, or add one to the config and use a DummyScheduler."
            )

    def _find_scheduler(self, training: _Training, *, alone: bool) -> None:
        for scheduler in self._schedulers:
            if not alone and getattr(scheduler, "optimizer", None) is not training.source:
                continue
            if schedulers.belongs_to_engine(scheduler):
                if training.modules and training.scheduler is None:
                    training.scheduler = scheduler
            elif "scheduler" in self._config or isinstance(training.source, DummyOptim):
                raise schedulers.clash_with_config()

    def _check(self, training: _Training) -> None:
        is_dummy = isinstance(training.source, DummyOptim)
        if is_dummy and not training.modules:
            raise Prepared.refusal(
                "No prepared model has the parameters of this DummyOptim. Prepare it with its model."
            )
        inside = set().union(*map(pairing.ids_in, training.modules))
        if is_dummy and not inside.issuperset(map(id, training.params)):
            raise Prepared.refusal(
                "This DummyOptim also has parameters that are in no prepared model, and DeepSpeed would not "
                "train them. Pass a torch optimizer in its place, or register them in the model."
            )
        is_scheduled = isinstance(training.scheduler, DummyScheduler) or "scheduler" in self._config
        if training.modules and not is_dummy:
            outside.check_optimizer(
                training.source,
                training.modules,
                map(module_of, self._accelerator._models),
                self._accelerator.device,
                engine_schedules=is_scheduled,
            )
        is_configured = is_dummy or training.scheduler is not None or "scheduler" in self._config
        if training.joins and (len(training.modules) > 1 or is_configured or "optimizer" in self._config):
            raise Prepared.refusal(
                "A model's second optimizer has to be a torch optimizer of that model alone, with a torch "
                "scheduler if any. Take both out of the DeepSpeed config, and pass an optimizer over several "
                "models first."
            )
        is_mixed = (
            training.joins or len(training.modules) > 1 or not inside.issuperset(map(id, training.params))
        )
        if training.modules and is_mixed and configs.is_model_parallel(self._accelerator):
            raise Prepared.refusal(
                "Under sequence, expert or tensor parallelism, a model has one optimizer, which has nothing "
                "else. Use parameter groups, and register all that it trains in one module."
            )
        if len(training.modules) > 1 and is_configured:
            raise Prepared.refusal(
                "An optimizer over several models has to be a torch optimizer, with a torch scheduler if "
                "any. Take both out of the DeepSpeed config, or give each model its own."
            )

    def _make_engine(self, module: nn.Module, training: _Training | None) -> None:
        accelerator = self._accelerator
        extras, user = [], None
        if training is not None:
            position = training.modules.index(module)
            given = training.parts[position].optimizer if training.parts else training.source
            if isinstance(given, Optimizer):
                user = UserOptimizer(given, module)
            extras = [user.optimizer if user else given]
            extras += [training.scheduler] if training.scheduler is not None else []

        # An engine cannot be given an optimizer afterwards, and the program holds the one that it got before.
        earlier = self._engines.get(module)
        has_configured_optimizer = "optimizer" in self._config
        with (
            configs.own_config(accelerator, self._loaders, module, extras[0] if extras else None),
            added(accelerator, deepspeed_engine_wrapped=None, _models=[], _optimizers=[], _schedulers=[]),
            nullcontext() if earlier is None else reinitializing(earlier, lambda: destroy(earlier)),
            precision.making_engine(accelerator, module, training.params if training else ()),
        ):
            precision.wrap_forward(accelerator, module)
            engine, *_ = self._call_stock(module, *extras)
        model = Prepared(accelerator, engine)
        model.has_lost_optimizer = has_configured_optimizer and training is None
        model.start({engine: user} if user else {})
        self._engines[module] = engine
        _extend(accelerator._models, [engine])
        if training is not None:
            training.models.append(model)
            training.engines.append(engine)

    def _join(self, training: _Training) -> None:
        accelerator, [module] = self._accelerator, training.modules
        model = Prepared.find(self._engines[module])
        user = UserOptimizer(training.source, module)
        assert model is not None
        skeleton = Skeleton(module, set(training.params))
        with (
            configs.own_config(accelerator, [], skeleton, user.optimizer) as config,
            added(accelerator, deepspeed_engine_wrapped=None, _models=[], _optimizers=[], _schedulers=[]),
            precision.making_engine(accelerator, skeleton),
        ):
            for key in MONITORS:
                config.pop(key, None)
            engine, _ = self._stock(skeleton, user.optimizer)
        model.add_engine(engine, user)
        training.models, training.engines = [model], [engine]

    def _call_stock(self, *items: object) -> list[Any]:
        """Call stock's `prepare()`. The first call also gets the dataloaders, for their batch size."""
        loaders, self._loaders = self._loaders, []
        returned = self._stock(*items, *loaders)
        results = list(returned) if len(items) + len(loaders) > 1 else [returned]
        self._results.update(zip(map(id, loaders), results[len(items) :], strict=True))
        return results[: len(items)]

    def _wrap_optimizer(self, training: _Training) -> None:
        source = training.source
        wrapper = training.wrapper or PhasedOptimizer.take_over(
            DeepSpeedOptimizerWrapper(source), source, training.params
        )
        self._results[id(source)] = wrapper
        if training.models:
            wrapper.params = wrapper.params or list(training.modules[0].parameters())
            wrapper.bind(training.models, training.engines, training.parts)
        if training.scheduler is not None:
            self._results[id(training.scheduler)] = schedulers.give_to_engine(wrapper, training.scheduler)


def _can_train(module: nn.Module) -> bool:
    return any(param.requires_grad for param in module.parameters())


def _extend(items: list[Any], more: list[Any]) -> None:
    for item in more:
        if not any(item is known for known in items):
            items.append(item)


def _point_stock_at_an_engine(accelerator: Any) -> None:
    """Set `deepspeed_engine_wrapped`, which other libraries read, and stock needs after `disable()`."""
    if prepared := models_of(accelerator):
        engine = next((model for model in prepared if model.engines), prepared[0]).front
        if getattr(accelerator.deepspeed_engine_wrapped, "engine", None) is not engine:
            accelerator.deepspeed_engine_wrapped = DeepSpeedEngineWrapper(engine)
