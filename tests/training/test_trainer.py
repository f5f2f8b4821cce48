import copy
import random
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from regrow.stateful import sparsify
from regrow.stateful.training import (
    Callback,
    Checkpoint,
    Loop,
    MetricsFile,
    OptimizerCallback,
    SchedulerCallback,
    Trainer,
)

from .runs import RIGL, assert_equal, contents, metrics
from .user_code import Net, blobs

LOSS = nn.functional.cross_entropy
TRAIN, VAL = blobs()
VERSION_1 = Path(__file__).parent / "data" / "checkpoint_v1.pt"


def make_trainer(*callbacks, seed=0, sparsity=RIGL, model=Net):
    torch.manual_seed(seed)
    optimizer = OptimizerCallback(lambda model: sparsify(model, torch.optim.Adam(model.parameters(), 0.05), sparsity))
    scheduler = SchedulerCallback(lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5))
    return Trainer(model(), LOSS, [scheduler, optimizer, *callbacks])


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer):
        if trainer.step == self.step:
            trainer.stop()


class Stream:
    """A loader with no length."""

    def __iter__(self):
        return iter(DataLoader(TRAIN, 12, shuffle=True))


def seed_the_rest(seed):
    random.seed(seed)
    numpy.random.seed(seed)


@pytest.mark.parametrize("clip", [None, 0.1])
def test_fit_is_the_plain_loop(clip):
    batches = list(DataLoader(TRAIN, 12))
    ours = Net(noisy=False)
    theirs = copy.deepcopy(ours)
    callbacks = [OptimizerCallback(torch.optim.SGD(ours.parameters(), 0.1))]
    Trainer(ours, LOSS, callbacks, clip_grad_norm=clip).fit(batches, epochs=2)
    optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
    for inputs, targets in batches * 2:
        optimizer.zero_grad()
        LOSS(theirs(inputs), targets).backward()
        if clip:
            assert nn.utils.clip_grad_norm_(theirs.parameters(), clip) > clip
        optimizer.step()
    assert_equal(ours.state_dict(), theirs.state_dict())


def test_hooks_come_in_order_with_their_arguments():
    calls = []
    recorder = Callback()
    for hook in (name for name in vars(Callback) if not name.startswith("_")):
        setattr(recorder, hook, lambda *arguments, hook=hook: calls.append((hook, arguments)))
    trainer, train, val = make_trainer(recorder), DataLoader(TRAIN, 12), DataLoader(VAL, 12)
    trainer.fit(train, val, steps=1)
    assert [hook for hook, _ in calls] == [
        *("setup", "on_fit_start", "on_before_optimizer_step", "on_after_optimizer_step", "on_train_batch_end"),
        *("on_validate_end", "on_log_metrics", "on_step_end", "on_fit_end", "teardown"),
    ]
    assert dict(calls)["on_fit_start"] == (trainer, train, val, Loop(steps=1, steps_per_epoch=5, validate_every=5))
    assert dict(calls)["on_after_optimizer_step"] == (trainer, trainer.model, trainer.optimizer)


def test_validation_needs_no_optimizer_weighs_examples_and_changes_nothing():
    model = Net()
    model.between[0].eval()
    trainer = Trainer(model, LOSS, [OptimizerCallback()])
    generator = torch.get_rng_state()
    found = trainer.validate(DataLoader(VAL, 12))
    assert_equal(torch.get_rng_state(), generator)
    assert model.training and not model.between[0].training
    inputs, targets = next(iter(DataLoader(VAL, 25)))
    outputs = model.eval()(inputs)
    accuracy = (outputs.argmax(1) == targets).sum().item() / 25
    assert found == pytest.approx({"val_loss": LOSS(outputs, targets).item(), "val_accuracy": accuracy})
    with pytest.raises(RuntimeError, match="needs an optimizer"):
        trainer.fit(DataLoader(TRAIN, 12), epochs=1)


def test_accuracy_leaves_out_ignored_labels():
    outputs, targets = torch.eye(3)[[0, 1, 2, 0]], torch.tensor([0, 2, -100, 0])
    assert Trainer(nn.Identity(), LOSS).validate([(outputs, targets)])["val_accuracy"] == 2 / 3
    outputs[0] = torch.nan  # whose argmax is 0
    assert Trainer(nn.Identity(), LOSS).validate([(outputs, targets)])["val_accuracy"] == 1 / 3


LOADERS = {
    "shuffled": lambda: DataLoader(TRAIN, 12, shuffle=True),
    "own generator": lambda: DataLoader(TRAIN, 12, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "workers": lambda: DataLoader(TRAIN, 12, shuffle=True, num_workers=1),
    "no length": Stream,
}


@pytest.mark.parametrize("loader", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize("stop", [3, 5, 8])
@pytest.mark.parametrize("algorithm", ["rigl", "set"])
def test_a_resumed_run_is_the_unbroken_one(loader, stop, algorithm):
    def run(folder, *callbacks, seed=0, resume=False):
        files = Checkpoint(f"{folder}/checkpoint.pt"), MetricsFile(f"{folder}/metrics.jsonl")
        trainer = make_trainer(*files, *callbacks, seed=seed, sparsity=RIGL | {"algorithm": algorithm})
        seed_the_rest(seed)
        if resume:
            trainer.load_checkpoint(f"{folder}/checkpoint.pt")
        trainer.fit(loader(), DataLoader(VAL, 12), steps=13, validate_every=2)
        return trainer

    unbroken = run("a")
    assert run("b", StopAt(stop)).step == stop
    resumed = run("b", seed=99, resume=True)
    assert_equal(resumed.model.state_dict(), unbroken.model.state_dict())
    assert_equal(resumed.optimizer.masks(), unbroken.optimizer.masks())
    assert metrics("a") == metrics("b")


def test_saving_validating_and_fitting_in_parts_do_not_change_the_run():
    plain = make_trainer()
    seed_the_rest(0)
    plain.fit(LOADERS["shuffled"](), steps=12)
    busy = make_trainer(Checkpoint("checkpoint.pt", every=1))
    seed_the_rest(0)
    for steps in (3, 5, 12):
        busy.fit(LOADERS["shuffled"](), DataLoader(VAL, 12), steps=steps, validate_every=1)
    assert_equal(busy.model.state_dict(), plain.model.state_dict())


def flip_a_weight(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path)["model"]["first.bias"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


def edited(**changes):
    return lambda path: torch.save(torch.load(path) | changes, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-30]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (flip_a_weight, "damaged"),
        (lambda path: path.write_text("epochs: 3"), "not a"),
        (lambda path: torch.save(Net().state_dict(), path), "not a regrow checkpoint"),
        (lambda path: torch.save(Net(), path), "not a regrow checkpoint"),
        (edited(version=4), "version 4, and this regrow reads up to 3"),
        (edited(ranks=[{}]), "'ranks' is missing or damaged"),
        (edited(model=Net(width=4).state_dict()), r"'first.weight' is \(4, 8\), not \(16, 8\)"),
        (edited(model=Net(noisy=False).state_dict()), "lacks 'between.0.weight'"),
        (edited(schedulers=[{}, {}]), "2 schedulers, and the trainer has 1"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name_and_changes_nothing(damage, message):
    def state(trainer):
        inner = trainer.optimizer.state_dict()
        rate = inner["param_groups"][0]["lr"]
        return [trainer.step, trainer.model.state_dict(), inner["state"], rate, trainer.optimizer.masks()]

    make_trainer(Checkpoint("bad.pt")).fit(DataLoader(TRAIN, 12), steps=6)
    damage(Path("bad.pt"))
    trainer = make_trainer(seed=1)
    trainer.fit(DataLoader(TRAIN, 12), steps=1)
    before = copy.deepcopy(state(trainer))
    with pytest.raises(ValueError, match=f"bad.pt.*{message}"):
        trainer.load_checkpoint("bad.pt")
    assert_equal(state(trainer), before)


def test_state_that_would_not_load_never_replaces_a_checkpoint():
    class SavesAnObject(Callback):
        def on_save_checkpoint(self, trainer, state_dict):
            state_dict["path"] = Path("x")

    make_trainer().save_checkpoint("checkpoint.pt")
    before = Path("checkpoint.pt").read_bytes()
    with pytest.raises(ValueError, match="pathlib.*weights_only"):
        make_trainer(SavesAnObject()).save_checkpoint("checkpoint.pt")
    assert Path("checkpoint.pt").read_bytes() == before


@pytest.mark.parametrize("callback", [Checkpoint, MetricsFile])
def test_a_new_run_leaves_the_files_of_another_alone(callback):
    make_trainer(callback("file")).fit(DataLoader(TRAIN, 12), steps=2)
    before = Path("file").read_bytes()
    with pytest.raises(FileExistsError, match="file .*another run's"):
        make_trainer(callback("file")).fit(DataLoader(TRAIN, 12), steps=2)
    assert Path("file").read_bytes() == before


@pytest.mark.parametrize("kinds", [[Checkpoint], [MetricsFile], [MetricsFile, Checkpoint]])
def test_a_resumed_run_leaves_the_files_of_another_alone(kinds):
    def trainer_in(folder, seed):
        return make_trainer(*(kind(f"{folder}/{kind.__name__}") for kind in kinds), seed=seed)

    batches, seed = list(DataLoader(blobs(noisy=False)[1], 12))[:2], int(Checkpoint not in kinds)
    trainer_in("theirs", seed).fit(batches, steps=5)  # with the same seed, even the losses agree
    before = contents("theirs")
    ours = trainer_in("ours", 0)
    ours.fit(batches, steps=2)
    ours.save_checkpoint("ours.pt")
    resumed = trainer_in("theirs", 0)
    resumed.load_checkpoint("ours.pt")
    with pytest.raises(FileExistsError, match="another run's"):
        resumed.fit(batches, steps=3)
    assert contents("theirs") == before


def test_a_checkpoint_has_the_state_of_callbacks_that_are_listed_after_it():
    class Last(Callback):
        def on_step_end(self, trainer):
            self.step = trainer.step

        def on_save_checkpoint(self, trainer, state_dict):
            state_dict["seen"] = self.step

    make_trainer(Checkpoint("checkpoint.pt", every=2), Last()).fit(DataLoader(TRAIN, 12), steps=2)
    assert torch.load("checkpoint.pt")["seen"] == 2


def test_a_version_1_checkpoint_still_resumes():
    trainer = make_trainer(model=lambda: nn.Linear(8, 3))
    trainer.load_checkpoint(VERSION_1)
    saved = torch.load(VERSION_1, weights_only=True)
    assert (saved["version"], trainer.step, trainer.optimizer.param_groups[0]["lr"]) == (1, 7, 0.025)
    assert_equal(trainer.model.state_dict(), saved["model"])
    assert_equal(trainer.optimizer.masks(), saved["optimizer"]["sparsity"]["masks"])
    trainer.fit(LOADERS["shuffled"](), steps=12)
    assert trainer.optimizer.state[trainer.model.weight]["step"] == 12
    assert trainer.optimizer.param_groups[0]["lr"] == 0.00625


@pytest.mark.parametrize(("name", "value"), [("last.bias", torch.nan), ("between.0.running_var", torch.inf)])
def test_a_model_that_diverged_ends_the_run_and_replaces_no_checkpoint(name, value):
    class Spoil(Callback):
        def on_step_end(self, trainer):
            if trainer.step == 3:
                trainer.model.state_dict()[name].fill_(value)

    def with_a_mask():
        model = Net()
        model.register_buffer("mask", torch.tensor([-torch.inf]))
        return model

    trainer = make_trainer(Checkpoint("checkpoint.pt", every=2), Spoil(), model=with_a_mask)
    with pytest.raises(FloatingPointError, match="after step 4"):
        trainer.fit(DataLoader(TRAIN, 12), steps=9)
    with pytest.raises(FloatingPointError):
        trainer.save_checkpoint("checkpoint.pt")
    assert torch.load("checkpoint.pt")["step"] == 2


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        (DataLoader(TRAIN), {}, "exactly one"),
        (DataLoader(TRAIN), {"epochs": 1, "steps": 1}, "exactly one"),
        (DataLoader(TRAIN), {"epochs": 0.5}, "epochs is 0.5"),
        (DataLoader(TRAIN), {"steps": 1, "validate_every": 0}, "validate_every is 0"),
        (Stream(), {"epochs": 1}, "no length"),
        ([], {"epochs": 1}, "empty"),
        (iter([(torch.ones(2, 8), torch.tensor([0, 1]))]), {"steps": 2}, "no batch in epoch 2"),
        ([torch.ones(2, 8)], {"steps": 1}, r"pair \(input, target\)"),
    ],
)
def test_a_bad_plan_is_refused(loader, options, message):
    with pytest.raises(ValueError, match=message):
        make_trainer().fit(loader, **options)


@pytest.mark.slow
def test_the_trainer_needs_only_torch():
    script = """
import sys
sys.modules.update(dict.fromkeys(["matplotlib", "numpy", "safetensors", "sklearn", "tensorboard", "tqdm", "yaml"]))
import torch
from regrow.stateful import cli
from regrow.stateful.training import Checkpoint, OptimizerCallback, Trainer
callbacks = [OptimizerCallback(lambda model: torch.optim.SGD(model.parameters())), Checkpoint("checkpoint.pt")]
Trainer(torch.nn.Linear(1, 1), torch.nn.MSELoss(), callbacks).fit([torch.ones(2, 1).unbind()], epochs=1)
print(cli.main(["train"]), cli.main(["export", "checkpoint.pt"]), cli.main(["compare", "."]))
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True, timeout=300)
    assert done.stdout == "2 2 2\n", done.stderr
    assert [line.count("'train' extra") for line in done.stderr.splitlines()] == [1, 1, 1]


def test_the_example_in_the_docs_runs_and_then_resumes():
    page = (Path(__file__).parents[2] / "docs" / "reference" / "trainer.md").read_text()
    script = page.split("```python\n")[1].split("```")[0]
    first, second = {}, {}
    exec(script, first)
    exec(script, second)
    assert first["trainer"].metrics["val_accuracy"] > 0.8
    assert_equal(second["model"].state_dict(), first["model"].state_dict())


def test_inspect_reads_the_checkpoint_of_a_compiled_model(regrow):
    make_trainer().save_checkpoint("plain.pt")
    make_trainer(model=lambda: torch.compile(Net(), backend="eager")).save_checkpoint("compiled.pt")
    assert regrow("inspect", "compiled.pt").out == regrow("inspect", "plain.pt").out
    edited(model={})(Path("plain.pt"))
    assert "plain.pt: it has a mask for 'first.weight'" in regrow("inspect", "plain.pt", status=2).err


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
def test_a_full_disk_is_named_and_leaves_the_last_checkpoint():
    import resource

    trainer = make_trainer()
    trainer.save_checkpoint("checkpoint.pt")
    before = contents(".")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
    try:
        with pytest.raises(OSError, match="File too large: 'checkpoint.pt'"):
            trainer.save_checkpoint("checkpoint.pt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(".") == before
