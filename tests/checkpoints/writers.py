"""A small job for each writer of checkpoints.

`save(folder, seed, updates)` trains from that seed and saves, inside `around`. `resume(folder)` goes on as a
restarted job would, and returns its weights, which depend on every part of the checkpoint.
"""

import contextlib
from pathlib import Path

import torch
from accelerate.utils import ProjectConfiguration
from torch.nn.functional import cross_entropy
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.test_trainer import make_trainer
from tests.harness import models
from tests.harness.parity import make_engine, weights_of
from tests.lightning_opt_in.running import fabric_for, state_of
from tests.lightning_opt_in.test_fabric import networks, set_up, train
from tests.optimizers import zoo
from tests.optimizers.twins import run

UNWATCHED = contextlib.nullcontext()


class Engine:
    def __init__(self, setup, optimizer, tag):
        self.setup, self.optimizer, self.tag = setup, optimizer, tag

    def start(self, seed):
        return make_engine(
            self.setup, optimizer=zoo.make(self.optimizer), scheduler=models.decaying, seed=seed
        )

    def save(self, folder, seed, updates, around=UNWATCHED):
        engine = self.start(seed)
        run(engine, range(updates))
        with around:
            engine.save_checkpoint(folder, self.tag)

    def resume(self, folder, around=UNWATCHED):
        engine = self.start(9)
        with around:
            engine.load_checkpoint(folder)
        run(engine, [engine.global_steps])
        return weights_of(engine)


class Accelerate:
    """With two optimizers, and a hook that has a file of its own. `naming` says how folders are named."""

    def __init__(self, setup, naming):
        self.setup, self.naming = setup, naming

    @contextlib.contextmanager
    def started(self, folder, seed):
        project = ProjectConfiguration(
            folder, automatic_checkpoint_naming=self.naming == "automatic", total_limit=1
        )
        with runs.fresh_process():
            accelerator, module = runs.make_accelerator(self.setup, project_config=project), runs.net(seed)
            head = list(module.last.parameters())
            rest = [param for param in module.parameters() if param not in set(head)]
            optimizers = [torch.optim.AdamW(rest, 0.01), torch.optim.SGD(head, 0.05, momentum=0.8)]
            model, *parts = accelerator.prepare(module, *optimizers, models.decaying(optimizers[0]))
            gain = [1.0 + seed]

            def save_gain(_models, _weights, output_dir):
                if accelerator.is_main_process:
                    Path(output_dir, "gain.txt").write_text(str(gain[0]))

            def load_gain(_models, input_dir):
                gain[0] = float(Path(input_dir, "gain.txt").read_text())

            def update():
                accelerator.backward(gain[0] * runs.loss_of(model, model.global_steps))
                for part in parts:
                    part.step()
                model.zero_grad()

            accelerator.register_save_state_pre_hook(save_gain)
            accelerator.register_load_state_pre_hook(load_gain)
            yield accelerator, module, update

    def save(self, folder, seed, updates, around=UNWATCHED):
        with self.started(folder, seed) as (accelerator, _, update):
            for _ in range(updates):
                update()
            accelerator.project_configuration.iteration = updates
            with around:
                accelerator.save_state(folder / (f"step_{updates}" if self.naming == "by step" else "last"))

    def resume(self, folder, around=UNWATCHED):
        with self.started(folder, 9) as (accelerator, module, update):
            latest = None if self.naming == "automatic" else max(folder.glob("[ls]*"))
            with around:
                accelerator.load_state(latest)
            update()
            return state_of(module)


class Bigrams(torch.nn.Sequential):
    """For the Trainer. A new process takes a second to save a model of transformers' own."""

    def __init__(self):
        super().__init__(torch.nn.Embedding(19, 3), torch.nn.Dropout(0.3), torch.nn.Linear(3, 19))

    def forward(self, input_ids, labels):
        return {"loss": cross_entropy(super().forward(input_ids[:, :-1]).transpose(1, 2), labels[:, 1:])}


class Trainer:
    """Its last update is saved, or with `over` always its first."""

    def __init__(self, setup, over=False, names_checkpoint=False):
        self.setup, self.over, self.names_checkpoint = setup, over, names_checkpoint

    def make(self, folder, seed, callbacks=(), **arguments):
        model, options = models.seeded(Bigrams, seed), lambda _: {"callbacks": list(callbacks)}
        return make_trainer(self.setup, folder, model, options=options, optim="adamw_torch", **arguments)

    def save(self, folder, seed, updates, around=UNWATCHED):
        updates = 1 if self.over else updates

        class Stop(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                control.should_save = control.should_training_stop = state.global_step == updates

        with runs.fresh_process():
            trainer = self.make(folder, seed, [Stop], save_total_limit=1)
            with around:
                trainer.train()

    def resume(self, folder, around=UNWATCHED):
        with runs.fresh_process():
            trainer = self.make(folder, 9)
            checkpoint = get_last_checkpoint(trainer.args.output_dir) if self.names_checkpoint else True
            with around:
                trainer.train(resume_from_checkpoint=checkpoint)
            return runs.weights(trainer.model_wrapped)


class Fabric:
    def __init__(self, setup, keys):
        self.setup, self.keys = setup, keys

    def start(self, seed):
        dsdecouple.enable("lightning")
        fabric, parts = fabric_for(self.setup), models.seeded(networks, seed)
        everything = set_up(fabric, parts)
        return fabric, parts, everything, {key: everything[key] for key in self.keys}

    def save(self, folder, seed, updates, around=UNWATCHED):
        fabric, _, everything, state = self.start(seed)
        train(fabric, everything, updates)
        with around:
            fabric.save(folder / "last.ckpt", state)

    def resume(self, folder, around=UNWATCHED):
        fabric, parts, everything, state = self.start(9)
        with around:
            fabric.load(folder / "last.ckpt", state)
        train(fabric, everything, 1)
        return state_of(parts.critic)


WRITERS = {
    "engine-z2-same-tag": Engine("z2", "Adam", "last"),
    "engine-z3-same-tag": Engine("z3", "Adafactor", "last"),
    "engine-z1-new-tag": Engine("z1-bf16", "Adam", None),
    "accelerate-same-folder": Accelerate("z2", "last"),
    "accelerate-new-folder": Accelerate("z0", "by step"),
    "accelerate-total-limit": Accelerate("z1", "automatic"),
    "trainer-run-again": Trainer("z2", over=True),
    "trainer-total-limit": Trainer("z3", names_checkpoint=True),
    "fabric-one-model": Fabric("z2", ("critic", "critic_optimizer")),
    "fabric-two-models": Fabric("z1", ("critic", "critic_optimizer", "teacher")),
}
