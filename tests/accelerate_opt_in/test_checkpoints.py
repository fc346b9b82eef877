"""save_state() and load_state()."""

import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import ProjectConfiguration
from torch import nn

import dsdecouple
from tests.accelerate_opt_in import runs
from tests.accelerate_opt_in.runs import loss_of, train
from tests.harness import disks, models
from tests.harness.parity import assert_close
from tests.harness.setups import STAGES
from tests.lightning_opt_in.running import on_rank_0
from tests.phases.test_interrupted_updates import interrupted_in_group

pytestmark = runs.on_two_ranks


class Everything:
    """A model with its optimizer, two that share one, a frozen one, one with no engine, and a tensor."""

    def __init__(self, setup, seed, **options):
        self.accelerator = accelerator = runs.make_accelerator(setup, **options)
        alone, left, right, frozen, plain = (runs.net(seed + n, outputs=5) for n in range(5))
        self.gain = torch.ones(1, device=accelerator.device, requires_grad=True)
        optimizers = [
            models.adamw(alone),
            models.sgd(nn.ModuleList([left, right])),
            torch.optim.SGD([self.gain], 0.01, momentum=0.9),
        ]
        schedulers = [models.decaying(optimizer) for optimizer in optimizers]
        items = accelerator.prepare(
            frozen.requires_grad_(False), alone, left, right, *optimizers, *schedulers
        )
        self.models, self.optimizers, self.schedulers = list(items[:4]), items[4:7], items[7:]
        self.models.insert(0, accelerator.prepare_model(plain.requires_grad_(False), evaluation_mode=True))

    def train(self, numbers):
        for number in numbers:
            self.accelerator.backward(self.gain * loss_of(nn.Sequential(*self.models), number))
            self.gain.grad = self.accelerator.reduce(self.gain.grad, "mean")
            for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        return [*map(runs.weights, self.models), self.gain.detach().clone()]


@pytest.mark.parametrize("setup", [*STAGES, "z1-bf16"])
def test_a_resumed_run_equals_an_unbroken_one(setup, tmp_path):
    with runs.fresh_process():
        run = Everything(setup, seed=0)
        *_, gain = run.train(range(2))
        run.accelerator.save_state(tmp_path)
        expected = run.train(range(2, 4))
    with runs.fresh_process():
        run = Everything(setup, seed=10)
        run.accelerator.load_state(tmp_path)
        run.gain.data.copy_(gain)  # Accelerate saves no tensor outside a model, on DDP either.
        assert_close(run.train(range(2, 4)), expected, 0)


def test_the_layout_of_version_1_is_read_and_a_later_one_is_refused(tmp_path):
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z3")
        gain = torch.ones(1, requires_grad=True)
        frozen, optimizer = accelerator.prepare(
            runs.net().requires_grad_(False), torch.optim.SGD([gain], 0.1)
        )

        def load(name, **contents):
            dist.barrier()
            (tmp_path / name).parent.mkdir(exist_ok=True)
            accelerator.save(contents, tmp_path / name)
            dist.barrier()
            accelerator.load_state(tmp_path)

        weights, optimizers = runs.net(7).state_dict(), [torch.optim.SGD([gain], 0.7).state_dict()]
        with pytest.raises(dsdecouple.DecoupleError, match="is missing"):
            load("pytorch_model/dsdecouple_weights.pt", version=1, weights=weights)
        with pytest.raises(dsdecouple.DecoupleError, match="later release"):
            load("dsdecouple_optimizers.pt", version=2, optimizers=optimizers)
        with pytest.raises(dsdecouple.DecoupleError, match="0 optimizers"):
            load("dsdecouple_optimizers.pt", version=1, optimizers=[])
        load("dsdecouple_optimizers.pt", version=1, optimizers=optimizers)
        assert optimizer.param_groups[0]["lr"] == 0.7
        assert_close(runs.weights(frozen), runs.weights(runs.net(7)), 0)


@pytest.mark.parametrize("setup", ["z0", "z2", "z3"])
@pytest.mark.parametrize(("writer", "reader"), [("accelerate", None), (None, "accelerate")])
def test_a_checkpoint_moves_to_and_from_stock(setup, writer, reader, tmp_path):
    def resumable():
        accelerator, model = runs.make_accelerator(setup, {"gradient_clipping": 0}), runs.net()
        optimizer = models.adamw(model)
        return accelerator, *accelerator.prepare(model, optimizer, models.decaying(optimizer))

    with runs.fresh_process(writer):
        accelerator, model, optimizer, scheduler = resumable()
        train(accelerator, model, optimizer, range(2), scheduler)
        accelerator.save_state(tmp_path)
        train(accelerator, model, optimizer, range(2, 4), scheduler)
        expected = runs.weights(model)
    dist.barrier()
    with runs.fresh_process(reader):
        accelerator, model, optimizer, scheduler = resumable()
        accelerator.load_state(tmp_path)
        train(accelerator, model, optimizer, range(2, 4), scheduler)
        assert_close(runs.weights(model), expected, 1e-6)
        assert model.global_steps == 4


def test_a_save_that_fails_leaves_the_earlier_one(tmp_path):
    with runs.fresh_process():
        run, folder = Everything("z3", seed=0), tmp_path / "last"
        run.accelerator.register_for_checkpointing(run.schedulers[0])
        *at_save, _ = run.train([0])
        assert run.accelerator.save_state(folder) == folder
        run.train([1])
        failures = disks.fail_each_write(run.accelerator.save_state, folder)
        assert failures == sum(path.suffix in (".pt", ".bin", ".pkl") for path in folder.rglob("*"))
        run.accelerator.load_state(folder)
        assert_close(run.train([])[:-1], at_save, 0)


@pytest.mark.ranks(1)
def test_a_hook_sees_its_own_write_fail(tmp_path):
    went_on = []

    def save_average(_models, _weights, folder):
        torch.save(torch.tensor(len(went_on)), f"{folder}/average.tmp")
        went_on.append(Path(folder, "average.tmp").replace(Path(folder, "average.pt")))

    with runs.fresh_process():
        accelerator = runs.make_accelerator("z0")
        runs.prepared(accelerator)
        accelerator.register_save_state_pre_hook(save_average)
        accelerator.save_state(tmp_path)
        assert disks.fails_at(lambda: accelerator.save_state(tmp_path), 0, 1)
        assert len(went_on) == 1
        assert torch.load(tmp_path / "average.pt") == 0


def test_a_folder_with_the_marker_of_an_earlier_release_is_refused_until_a_save_succeeds(tmp_path):
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z2")
        runs.prepared(accelerator)
        accelerator.save_state(tmp_path)
        on_rank_0((tmp_path / "dsdecouple_unfinished").touch)
        assert disks.fails_at(lambda: accelerator.save_state(tmp_path), 1, 1)
        with pytest.raises(dsdecouple.DecoupleError, match=r"save_state\(\) to it did not finish"):
            accelerator.load_state(tmp_path)
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)


def test_automatic_naming_resumes_from_the_newest_whole_checkpoint(tmp_path):
    with runs.fresh_process():
        project = ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=5)
        accelerator, parent = runs.make_accelerator("z2", project_config=project), tmp_path / "checkpoints"
        model, optimizer = runs.prepared(accelerator)
        with pytest.raises(FileNotFoundError, match="no checkpoint"):
            accelerator.load_state()
        for number in range(11):
            train(accelerator, model, optimizer, [number])
            assert accelerator.save_state() == parent / f"checkpoint_{number}"
        assert disks.fails_at(accelerator.save_state, 1, 1)
        dist.barrier()
        assert {each.name for each in parent.iterdir()} == {f"checkpoint_{n}" for n in range(6, 11)}
        accelerator.load_state()
        assert model.global_steps == 11

        on_rank_0((parent / "checkpoint_10/dsdecouple_unfinished").touch)
        on_rank_0(disks.cut_short, parent / "checkpoint_9/random_states_1.pkl")
        on_rank_0(next(parent.glob("checkpoint_8/*/zero_pp_rank_1_*")).unlink)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            accelerator.load_state()
        assert model.global_steps == 8
        passed_over = [each for each in caught if "past a later one" in str(each.message)]
        assert len(passed_over) == 3 * accelerator.is_main_process

        project.iteration = 7
        with pytest.raises(ValueError, match="checkpoint_7 already exists"):
            accelerator.save_state()
        assert len(list(parent.iterdir())) == 5


def test_each_truncated_file_is_named_before_anything_is_loaded(tmp_path):
    with runs.fresh_process():
        run = Everything("z1-bf16", seed=0)
        run.accelerator.save_state(tmp_path)
        expected = run.train([0])
        files = sorted(path for path in tmp_path.rglob("*") if path.suffix in (".pt", ".bin", ".pkl"))
        assert {"dsdecouple_weights.pt", "dsdecouple_optimizers.pt"} < {file.name for file in files}
        for file in files:
            content = file.read_bytes()
            on_rank_0(disks.cut_short, file)
            with pytest.raises(dsdecouple.DecoupleError, match=f"{file.relative_to(tmp_path)} is cut short"):
                run.accelerator.load_state(tmp_path)
            on_rank_0(file.write_bytes, content)
        assert_close(run.train([]), expected, 0)


def test_a_refused_save_keeps_the_earlier_one(tmp_path):
    with runs.fresh_process():
        accelerator = runs.make_accelerator("z2")
        runs.prepared(accelerator)
        model, optimizer = runs.prepared(accelerator, models.adamw)
        accelerator.save_state(tmp_path)
        at_save = runs.weights(model)
        with interrupted_in_group(1):
            train(accelerator, model, optimizer)
        for save in (lambda: accelerator.save_state(tmp_path), lambda: accelerator.get_state_dict(model)):
            with pytest.raises(dsdecouple.PhaseOrderError, match="interrupted an update"):
                save()
        accelerator.load_state(tmp_path)
        with pytest.raises(TypeError, match="misspelt"):
            accelerator.save_state(tmp_path, misspelt=True)
        accelerator.load_state(tmp_path)
        assert_close(runs.weights(model), at_save, 0)
