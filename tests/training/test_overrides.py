"""``regrow train --set``."""

import os
from pathlib import Path

import pytest

from regrow.stateful.cli.config import for_new_run, load_config
from regrow.stateful.cli.config_keys import DEFAULTS
from regrow.stateful.cli.overrides import parse_override

from .runs import assert_same_run, contents, write_config
from .test_config import nested_aliases


def load(text, *changes):
    if text is not None:
        Path("run.yaml").write_text(text)
    return load_config(None if text is None else Path("run.yaml"), [parse_override(change) for change in changes])


def flags(*changes):
    return [word for change in changes for word in ("--set", change)]


def test_one_key_of_a_default_section_leaves_the_rest():
    config = load(None, "sparsity.sparsity=0.95", "optimizer.lr=3e-3", "sparsity.update.freq=5")
    assert config["sparsity"] == DEFAULTS["sparsity"] | {"sparsity": 0.95, "update": {"freq": 5, "stop": "75%"}}
    assert config["optimizer"] == {"type": "adam", "lr": 0.003}
    assert load(None)["sparsity"]["update"]["freq"] == 25


@pytest.mark.parametrize(
    ("text", "changes", "same_as"),
    [
        ("seed: 1", ["seed=2", " SEED = '3' "], "seed: 3"),
        ("model: cnn", ["model.dropout=10%"], "model: {type: cnn, dropout: 10%}"),
        ("optimizer: sgd", ["Optimizer.LR=1E-3"], "optimizer: {type: sgd, lr: 0.001}"),
        ("sparsity: 0.5", ["sparsity.pattern=2:4"], "sparsity: {sparsity: 0.5, pattern: '2:4'}"),
        ("seed: 0", ["sparsity=null"], "sparsity: null"),
        ("seed: 0", ["sparsity={Algorithm: GMP}", "sparsity.algorithm=SET"], "sparsity: {algorithm: set}"),
        ("seed: 0", ["model.hidden.1=7", "model.hidden.2=5"], "model: {hidden: [256, 7, 5]}"),
        ("model: mlp", ["model.hidden=[1, 2]"], "model: {hidden: [1, 2]}"),
        ("model: {hidden: [4]}", ["model.target=My:Net"], "model: {target: 'My:Net'}"),
        ("seed: 0", ["model.args.Name=A=b", "model.target=a:b"], "model: {target: 'a:b', args: {Name: A=b}}"),
        ("model: {target: 'a:b', args: {c: 1}}", ["model.type=cnn"], "model: cnn"),
        (
            "model: {target: 'a:b', args: &a {n: 1}}\ndata: {target: 'a:c', args: {m: *a}}",
            ["model.args.n=null"],
            "model: {target: 'a:b', args: {n: null}}\ndata: {target: 'a:c', args: {m: {n: 1}}}",
        ),
        (
            "sparsity: [{sparsity: 0.1}, {sparsity: 0.2}]",
            ["sparsity.1.exclude=['Head.*']"],
            "sparsity: [{sparsity: 0.1}, {sparsity: 0.2, exclude: ['Head.*']}]",
        ),
        ("seed: 0", ["schedules.Betas.0=0.8"], "schedules: {betas.0: 0.8}"),
        (
            "schedules: {betas.0: {init: 1, a: 1}}",
            ["schedules.betas.0.init=2"],
            "schedules: {betas.0: {init: 2, a: 1}}",
        ),
        ("schedules: {lr: [1, 2]}", ["schedules.lr.0=3"], "schedules: {lr: [3, 2]}"),
        (
            "sparsity: {distribution: {'a.*': {final: 0.5}}}",
            ["sparsity.distribution.a.*.Final=0.9"],
            "sparsity: {distribution: {'a.*': {final: 0.9}}}",
        ),
        (
            "sparsity: {algorithm: rigl, update: {freq: 5}, drop_fraction: 0.1, packed: true}",
            ["sparsity.algorithm=GMP"],
            "sparsity: {algorithm: gmp, update: {freq: 5}, packed: true}",
        ),
        ("epochs: 3", ["steps=5"], "steps: 5"),
        ("steps: 5\nepochs: null", ["epochs=3"], "epochs: 3"),
        ("epochs: 3", ["steps=null"], "epochs: 3"),
    ],
)
def test_an_override_means_what_the_file_would(text, changes, same_as):
    assert load(text, *changes) == load(same_as)


def test_a_new_glob_goes_before_one_that_covers_it():
    changes = "sparsity.distribution.0.Weight=50%", "sparsity.distribution.*=0.1"
    budget = load("sparsity: {distribution: {'b.*': 0.3, '0.*': 0.2}}", *changes)["sparsity"]["distribution"]
    assert list(budget.items()) == [("b.*", 0.3), ("0.Weight", "50%"), ("0.*", 0.2), ("*", 0.1)]


def test_a_path_is_relative_to_where_it_was_written(project):
    path = write_config(project, weights="a.pt")
    config = load_config(path, [parse_override("data={type: idx, path: Images}")])
    found = [config["weights"], config["code_folder"], config["data"]["path"]]
    assert found == [os.path.realpath(name) for name in ("project/a.pt", "project", "Images")]
    assert load_config(path, [parse_override("weights=b.pt")])["weights"] == os.path.realpath("b.pt")


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ("epoch=3", "epoch: 3"),
        ("sparsty.sparsity=0.5", "sparsty: {sparsity: 0.5}"),
        ("batch_size=many", "batch_size: many"),
        ("model.hiden=[3]", "model: {type: mlp, hiden: [3]}"),
        ("model.hidden.0=0", "model: {hidden: [0, 128]}"),
        ("optimizer.lr=-1", "optimizer: {lr: -1}"),
        ("sparsity.update.stop=750%", "sparsity: {algorithm: rigl, sparsity: 0.9, update: {stop: 750%}}"),
        ("sparsity.distrbution=erk", "sparsity: {algorithm: rigl, sparsity: 0.9, distrbution: erk}"),
        ("sparsity.exclude=*.bias", "sparsity: {exclude: *.bias}"),
        ("model={type: mlp, type: cnn}", "model: {type: mlp, type: cnn}"),
        ("seed=" + "[" * 60 + "]" * 60, "seed: " + "[" * 60 + "]" * 60),
        ("seed=" + nested_aliases("[{}]"), nested_aliases("[{}]")),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_gets_the_message_that_it_gets_in_a_file(regrow, change, text):
    Path("run.yaml").write_text(text)
    expected = regrow("train", "run.yaml", status=2).err.replace("run.yaml", f"--set {change.partition('=')[0]}")
    assert regrow("train", "--set", change, status=2).err == expected
    assert os.listdir() == ["run.yaml"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["seed"], "must be KEY=VALUE"),
        (["optimizer..lr=1"], "must be KEY=VALUE"),
        (["sparsity="], "has no value"),
        (["model.hidden.3=1"], "model.hidden is a list of length 2"),
        (["model.hidden.-1=1"], "by its index from 0"),
        (["optimizer.betas.0=0.8"], "has no list optimizer.betas"),
        (["sparsity.sparsity.final=0.5"], "sparsity.sparsity is 0.9, which has no keys"),
        (["steps=3", "epochs=3"], "exactly one"),
        (["a." * 5000 + "a=1"], "at most 50 levels"),
        (["model.target=a:b", "model.args." + "a." * 30 + "a=" + "[" * 30 + "]" * 30], "in full: .* 50 levels"),
        (["model.target=a:b", *(f"model.args.k{i}=[&a {'x' * 999}, {'*a, ' * 400}]" for i in range(3))], "1,000,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_override_that_names_no_place_or_passes_a_limit_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        for_new_run(load(None, *changes))


def test_a_change_without_its_flag_is_told_so(regrow):
    assert "put --set before each" in regrow("train", "--set", "epochs=1", "seed=2", status=2).err


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        ("schedules: {lr: 0.1}", ["optimizer.LR=0.5"]),
        ("schedules: {lr: 0.1}", ["optimizer={type: sgd, lr: 0.5}"]),
        ("seed: 0", ["optimizer.lr=0.5", "schedules.lr=0.1"]),
        ("schedules: {lr: 0.1}\noptimizer: {lr: 0.01}", []),
    ],
)
def test_a_rate_that_a_schedule_would_replace_is_refused(text, changes):
    with pytest.raises(ValueError, match="optimizer.lr would have no effect, because schedules.lr replaces it"):
        load(text, *changes)


def test_a_rate_that_a_schedule_replaces_is_not_recorded():
    assert load("optimizer: {type: sgd, lr: 1}", "schedules.lr=0.1")["optimizer"] == {"type": "sgd"}
    assert load("schedules: {lr: 0.1}", "optimizer.type=sgd")["optimizer"] == {"type": "sgd"}


def test_overrides_are_saved_and_a_resume_finds_and_checks_them(regrow, no_picture):
    first, second = (flags("steps=2", "model.hidden=[8]", f"seed={seed}") for seed in (1, 2))
    regrow("train", *first)
    regrow("train", *second, "--resume", "--out", "runs/2")  # as a job that a cluster may restart
    regrow("train", "runs/1/config.yaml", "--set", "seed=2", "--out", "again")
    assert_same_run("again", "runs/2")
    assert "Resuming at step 2 of 2 on cpu, sparse, in runs/1" in regrow("train", *first, "--resume").out
    assert "in runs/2" in regrow("train", "runs/1/config.yaml", "--set", "seed=2", "--resume").out
    assert "in runs/2" in regrow("train", "--set", "checkpoint_every=1", "--resume").out
    assert "no run with these overrides" in regrow("train", "--set", "seed=1", "--resume", status=2).err
    assert "no run to resume" in regrow("train", "--set", "workers=1", "--resume", "--out", "typo", status=2).err
    before = contents("runs/1")
    assert "seed is 2, but was 1" in regrow("train", *second, "--resume", "--out", "runs/1", status=2).err
    assert contents("runs/1") == before
