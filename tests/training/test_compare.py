"""``regrow compare``."""

import io
import json
import os
import re
import shutil
import statistics
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from matplotlib.image import imread
from matplotlib.text import Text

from regrow.stateful.cli.comparison import make_comparison
from regrow.stateful.cli.comparison_picture import MAX_GROUPS, draw_comparison
from regrow.stateful.cli.finished_runs import select_runs

from .runs import RIGL, metrics, write_config


@pytest.fixture
def no_comparison_picture(monkeypatch):
    blank = SimpleNamespace(savefig=lambda file, **options: file.write(b"tEXtSoftware\0regrow compare"))
    monkeypatch.setattr("regrow.stateful.cli.compare_command.draw_comparison", lambda comparison: blank)


def write_run(name, accuracy=0.5, last_loss=1.0, **config):
    """A run of two steps, whose checkpoint was deleted."""
    folder = Path(name)
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({"steps": 2, "sparsity": RIGL} | config, sort_keys=False))
    rows = [
        {"step": 0, "sparsity": 0.25},
        {"step": 1, "loss": 3.0 - accuracy, "val_loss": 2.0, "val_accuracy": accuracy / 2},
        {"step": 2, "loss": 2.0, "val_loss": last_loss, "val_accuracy": accuracy, "sparsity": 0.5},
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "model.pt").touch()
    return folder


def table(done):
    header, *rows = (re.split(r"  +", line) for line in done.out.split("\n\n")[0].splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def test_real_runs_are_grouped_by_the_config_that_they_ran(regrow, project, no_picture):
    config = write_config(project, steps=4, epochs=None)
    for sparsity, seed in [(0.75, 0), (0.5, 0), (0.5, 1)]:
        regrow("train", config, "--set", f"sparsity.sparsity={sparsity}", "--set", f"seed={seed}")
    shutil.copy("runs/1/config.yaml", "runs/2/config.yaml")  # as if edited to start another run
    (project / "user_code.py").write_text("raise SystemExit")
    done = regrow("compare", "runs")
    losses = [metrics(f"runs/{number}")[-1]["val_loss"] for number in (2, 3)]
    first, second = table(done)
    assert first["validation loss"] == f"{statistics.mean(losses):.4f} ± {statistics.stdev(losses):.4f}"
    assert [first[key] for key in ("sparsity.sparsity", "seeds", "first run")] == ["0.5", "2", "runs/2"]
    assert second["validation accuracy"] == f"{metrics('runs/1')[-1]['val_accuracy']:.2%}"
    assert (second["final sparsity"], done.err) == ("75.0%", "")
    assert imread("comparison.png").std() > 0.05

    os.truncate("runs/3/checkpoint.pt", 1000)
    lines = Path("runs/2/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("runs/2/metrics.jsonl").write_text("".join(lines[:2] + lines[3:]))
    done = regrow("compare", "runs")  # which replaces its own picture
    assert "runs/2/metrics.jsonl lacks some" in done.err and "runs/3/checkpoint.pt: it is truncated" in done.err


@pytest.mark.usefixtures("no_comparison_picture")
class TestTable:
    def test_spellings_seeds_and_keys_without_effect_do_not_split_a_group(self, regrow):
        write_run("a", 0.5, sparsity=0.9)
        write_run("b", 0.6, sparsity={"type": "Static", "sparsity": "90%"}, seed=1, workers=2, validate_every=1)
        write_run("c", 0.7, sparsity=[{"sparsity": 0.9, "seed": 7}], model={"dropout": 0}, device="auto")
        (row,) = table(regrow("compare", "a", "b", "c"))
        assert list(row.values()) == ["1", "3", "60.00% ± 10.00%", "1.0000 ± 0.0000", "50.0%", "a"]

    def test_a_seed_of_the_masks_counts_only_where_it_had_an_effect(self, regrow, project, no_picture):
        for algorithm in ("rigl", "set"):
            for seed in (1, 2):
                sparsity = RIGL | {"algorithm": algorithm, "seed": seed}
                regrow("train", write_config(project, steps=5, epochs=None, sparsity=sparsity, validate_every=seed))
        done = regrow("compare", "runs")
        assert {row["sparsity.algorithm"]: row["seeds"] for row in table(done)} == {"rigl": "1", "set": "2"}
        assert "runs/2 is left out, because it repeats every loss of runs/1" in done.err

    def test_every_difference_between_groups_is_shown(self, regrow):
        write_run("a", batch_size=128)
        write_run("b", sparsity=None)
        write_run("c", clip_grad_norm=1)
        write_run("d")
        done = regrow("compare", "a", "b", "c", "d")
        keys = "first run", "sparsity.algorithm", "batch_size", "clip_grad_norm"
        assert [[row[key] for key in keys] for row in table(done)] == [
            ["b", "dense", "64", "-"],
            ["d", "rigl", "64", "-"],
            ["c", "rigl", "64", "1"],
            ["a", "rigl", "128", "-"],
        ]
        assert "Only in groups 2, 3, 4: sparsity.update.freq=3" in done.out

    def test_runs_that_cannot_be_compared_are_named(self, regrow):
        write_run("other_data", data={"target": "absent:load"})
        write_run("good")
        write_run("second", seed=2)
        write_run("repeat", workers=1)
        write_run("diverged", 0.0, None, seed=1)
        write_run("other_loss", loss={"label_smoothing": 0.1})
        (write_run("unfinished") / "model.pt").unlink()
        os.truncate(write_run("cut") / "metrics.jsonl", 120)
        write_run("text", last_loss="low")
        write_run("bad_config", epoch=3)
        Path("link").symlink_to("good")
        Path("empty").mkdir()
        Path("file").touch()
        reasons = {
            "other_data": "it has other data: data.target is absent:load there, and not set in good.",
            "repeat": "it repeats the settings and the seed of good.",
            "diverged": "it diverged",
            "other_loss": "it has another loss: loss.label_smoothing is 0.1 there, and 0 in good.",
            "unfinished": "it has not finished",
            "cut": "it is damaged. cut/metrics.jsonl lacks some",
            "text": "it is damaged. text/metrics.jsonl has 'low' as the val_loss of step 2.",
            "bad_config": "it is damaged. The config has the unknown key 'epoch'",
            "link": "it repeats the settings and the seed of good.",
            "empty": "it is not a run",
            "file": "it is a file",
            "absent": "there is no such folder",
        }
        done = regrow("compare", "other_data", "good", "second", *list(reasons)[1:])
        assert [name for name, why in reasons.items() if f"{name} is left out, because {why}" not in done.err] == []
        (row,) = table(done)
        assert (row["seeds"], row["test accuracy"]) == ("2 (+1 diverged)", "50.00% ± 0.00%")
        assert "Compared 2 runs, and left out 12." in done.out
        assert "None of these runs" in regrow("compare", "diverged", "empty", status=2).err

    def test_only_an_earlier_comparison_is_replaced_unasked(self, regrow):
        write_run("a")
        Path("comparison.png").write_text("mine")
        assert "--overwrite" in regrow("compare", "a", status=2).err
        assert "ends in .png" in regrow("compare", "a", "--out", "a/model.pt", "--overwrite", status=2).err
        assert "no folder" in regrow("compare", "a", "--out", "b/c.png", status=2).err
        assert Path("comparison.png").read_text() == "mine"
        regrow("compare", "a", "--overwrite")
        assert Path("comparison.png").read_text() != "mine"

    def test_names_and_values_stay_text(self, regrow):
        values = [r"$\broken{$", "_under", "a\nb\x1b[2J\u202e", "x" * 100_000, "日本語", "1", 1]
        names = [f"run\x1b[31m\n{index}" for index in range(len(values))]
        for name, value in zip(names, values, strict=True):
            write_run(name, model={"target": "a:b", "args": {"_$k\x07$": value}})
        done = regrow("compare", *names, "absent\x1b[2J\n")
        assert (done.out + done.err).replace("\n", "").isprintable() and done.err.count("\n") == 1
        cells = {row[r"model.args._$k\x07$"] for row in table(done)}
        assert cells == {
            r"'$\\broken{$'",
            "_under",
            r"'a\nb\x1b[2J\u202e'",
            f"{'x' * 16}…{'x' * 15}",
            "日本語",
            "'1'",
            "1",
        }

        with warnings.catch_warnings(action="error"):
            figure = draw_comparison(make_comparison(select_runs(list(map(Path, names)))))
            figure.savefig(io.BytesIO(), format="png", dpi=30)
        labels = {label.get_text()[3:] for label in figure.axes[2].get_yticklabels()}
        assert {r"_$k\x07$='$\\broken{$'", r"_$k\x07$=_under", r"_$k\x07$=\u65e5\u672c\u8a9e"} < labels


def test_the_picture_has_the_mean_and_spread_of_the_best_groups():
    runs = [write_run(f"{size}", size / 100, batch_size=size) for size in range(1, MAX_GROUPS + 3)]
    runs += [write_run(f"best{seed}", accuracy, seed=seed) for seed, accuracy in enumerate([0.7, 0.8, 0.9])]
    curves, _, finals, _ = draw_comparison(make_comparison(select_runs(runs))).axes
    labels = [label.get_text() for label in finals.get_yticklabels()]
    assert (len(labels), labels[0], labels[-1]) == (MAX_GROUPS, "4: batch_size=4", "43: batch_size=64")
    assert len(curves.lines) == 10 and list(curves.lines[-1].get_ydata()) == pytest.approx([0.4, 0.8])
    band = curves.collections[-1].get_paths()[0].vertices
    assert (band[:, 1].min(), band[:, 1].max()) == pytest.approx((0.35, 0.9))


def test_the_picture_names_each_group_once_states_the_finding_and_aligns_its_panels():
    runs = [write_run(f"{size}", size / 100, batch_size=size) for size in (20, 90)]
    figure = draw_comparison(make_comparison(select_runs(runs)))
    figure.draw_without_rendering()
    texts = [text.get_text() for text in figure.findobj(Text) if text.get_visible()]
    assert (texts.count("1: batch_size=20"), texts.count("2: batch_size=90")) == (1, 1)
    assert figure.get_suptitle() == "Group 2 has the best mean test accuracy: 90.00% (2 runs in 2 groups)"
    spans = [tuple(axes.get_position().intervalx) for axes in figure.axes]
    assert spans[:2] == spans[2:]
    colors = [label.get_color() for label in figure.axes[2].get_yticklabels()]
    assert colors == [line.get_color() for line in figure.axes[0].lines]
