import logging

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from regrow.stateful import sparsify
from regrow.stateful.training import (
    Callback,
    LogOptimizerParamGroup,
    LogSparsity,
    MetricsFile,
    OptimizerCallback,
    ProgressBar,
    SchedulerCallback,
    TensorBoardLogger,
    Trainer,
)

from .runs import RIGL, assert_equal, metrics

BATCHES = [(torch.randn(4, 10, generator=torch.Generator().manual_seed(i)), torch.ones(4, 2)) for i in range(3)]


def two_groups(model):
    return torch.optim.Adam([{"params": [model.weight], "tag": "matrix"}, {"params": [model.bias], "lr": 0.5}], 0.25)


def make_trainer(*callbacks, optimizer=two_groups):
    torch.manual_seed(0)
    return Trainer(nn.Linear(10, 2), nn.MSELoss(), [*callbacks, OptimizerCallback(optimizer)])


def test_the_optimizer_may_be_an_instance_a_function_or_none():
    optimizer = two_groups(nn.Linear(1, 1))
    assert make_trainer(optimizer=optimizer).optimizer is optimizer
    trainer = make_trainer()
    assert trainer.optimizer.param_groups[0]["params"][0] is trainer.model.weight
    assert make_trainer(optimizer=None).optimizer is None
    with pytest.raises(ValueError, match="optimizer is 'adam'"):
        OptimizerCallback("adam")
    with pytest.raises(ValueError, match="returned None"):
        make_trainer(optimizer=lambda model: None)


def test_a_load_says_whether_the_optimizer_state_was_there(caplog):
    trained = make_trainer()
    trained.fit(BATCHES, epochs=1)
    trained.save_checkpoint("with.pt")
    make_trainer(optimizer=None).save_checkpoint("without.pt")
    trainer = make_trainer()
    with caplog.at_level(logging.INFO, trainer.logger.name):
        trainer.load_checkpoint("without.pt")
        assert not trainer.optimizer.state
        trainer.load_checkpoint("with.pt")
    assert ["initial state stays" in message for message in caplog.messages] == [True, False]
    assert "found in the checkpoint and loaded" in caplog.messages[1]
    assert_equal(trainer.optimizer.state_dict()["state"], trained.optimizer.state_dict()["state"])


@pytest.mark.parametrize("keys", [lambda: "lr", lambda: ["lr"], lambda: (key for key in ["lr"])])
def test_the_logged_value_is_the_one_that_the_step_used(keys):
    class Halve(Callback):
        def on_after_optimizer_step(self, trainer, model, optimizer):
            optimizer.param_groups[1]["lr"] /= 2

    scheduler = SchedulerCallback(lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    make_trainer(scheduler, Halve(), LogOptimizerParamGroup(keys()), MetricsFile("metrics.jsonl")).fit(BATCHES, steps=2)
    assert [(row["lr/0"], row["lr/1"]) for row in metrics(".")] == [(0.25, 0.5), (0.125, 0.125)]


@pytest.mark.parametrize("keys", [3, None, ["lr", 3], b"lr"])
def test_keys_must_be_strings(keys):
    with pytest.raises(ValueError, match="must be a string or an iterable of strings"):
        LogOptimizerParamGroup(keys)


def test_a_key_that_a_group_lacks_is_refused_in_setup_but_only_with_an_optimizer():
    with pytest.raises(ValueError, match="'tag', but parameter group 1 has only"):
        make_trainer(LogOptimizerParamGroup("tag"))
    assert make_trainer(LogOptimizerParamGroup("tag"), optimizer=None).validate(BATCHES)["val_loss"] > 0


def test_a_plateau_scheduler_steps_on_validation():
    def scheduler(optimizer):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=1)

    trainer = make_trainer(SchedulerCallback(scheduler))
    trainer.fit(BATCHES, BATCHES, epochs=2)
    assert trainer.optimizer.param_groups[0]["lr"] == 0.25 / 4


def test_sparsity_and_churn_are_those_of_the_masks():
    masks = []

    class Watch(Callback):
        def on_step_end(self, trainer):
            masks.append(trainer.optimizer.masks()["weight"])

    def optimizer(model):
        return sparsify(model, torch.optim.SGD(model.parameters(), 0.1), RIGL | {"sparsity": 0.6})

    make_trainer(LogSparsity(), Watch(), MetricsFile("metrics.jsonl"), optimizer=optimizer).fit(BATCHES, steps=7)
    rows = {row["step"]: row for row in metrics(".") if "sparsity" in row}
    assert {step: (row["sparsity"], row["sparsity/weight"]) for step, row in rows.items()} == dict.fromkeys(
        [0, 3, 6], (0.6, 0.6)
    )
    for step in (3, 6):
        assert rows[step]["churn/weight"] == (masks[step - 1] & ~masks[step - 2]).sum().item() / 8 > 0


def test_the_metrics_file_is_strict_json_and_text_stays_text():
    trainer = make_trainer(MetricsFile("metrics.jsonl"), LogSparsity())
    trainer.log_metrics(a=torch.tensor(float("nan")), b=(1, float("inf")), **{"=c\n": '=1+1"\n'})
    trainer.fit(BATCHES, steps=1)
    first, second = metrics(".")
    assert first == {"step": 0, "a": None, "b": [1, None], "=c\n": '=1+1"\n'}
    assert second.keys() == {"step", "loss"}
    with pytest.raises(ValueError, match="metric 'model' is"):
        trainer.log_metrics(model=trainer.model)


def test_the_progress_bar_shows_steps_and_losses(capsys):
    make_trainer(ProgressBar()).fit(BATCHES, BATCHES, epochs=2)
    last = capsys.readouterr().err.split("\r")[-1]
    assert "6/6" in last and " loss=" in last and "val_loss=" in last


def test_tensorboard_shows_each_step_once_after_a_resume():
    trainer = make_trainer(TensorBoardLogger("board"), LogOptimizerParamGroup("betas"), MetricsFile("metrics.jsonl"))
    trainer.fit(BATCHES, steps=2)
    trainer.save_checkpoint("checkpoint.pt")
    trainer.fit(BATCHES, steps=4)
    trainer.load_checkpoint("checkpoint.pt")
    trainer.fit(BATCHES, steps=5)
    events = EventAccumulator("board").Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4, 5]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx([row["loss"] for row in metrics(".")])
    assert events.Scalars("betas/1/0")[0].value == pytest.approx(0.9)


def test_a_resume_cuts_no_file_but_one_of_metrics(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    trainer = make_trainer()
    trainer.fit(BATCHES, steps=1)
    trainer.save_checkpoint("checkpoint.pt")
    resumed = make_trainer(MetricsFile("notes.txt"))
    resumed.load_checkpoint("checkpoint.pt")
    with pytest.raises(FileExistsError, match="notes.txt is not a metrics file"):
        resumed.fit(BATCHES, steps=2)
    assert (tmp_path / "notes.txt").read_text() == "mine"
