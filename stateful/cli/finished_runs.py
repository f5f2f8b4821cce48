"""Read the results in run folders, and sort out the runs that cannot be compared. No code from a config is run."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..training.loggers import read_metrics
from .config import load_config, read_run_checkpoint
from .config_values import Config
from .messages import clipped, describe_error
from .run_folder import CHECKPOINT, CONFIG, METRICS, MODEL, PICTURE, is_run
from .settings import Settings, seeds_of, settings_of

VALIDATION = ("val_accuracy", "val_loss")


@dataclass(frozen=True)
class FinishedRun:
    """``curves`` has the finite values of each validation metric, by step. ``sparsity`` is the last one logged."""

    folder: Path
    config: Config
    settings: Settings
    steps: int
    curves: dict[str, dict[int, float]]
    sparsity: float

    def final(self, metric: str) -> float | None:
        return self.curves[metric].get(self.steps)

    @property
    def diverged(self) -> bool:
        return self.final("val_loss") is None


class Selection(NamedTuple):
    """The runs to compare, those that would be if they had not diverged, and the reason for each one left out."""

    runs: list[FinishedRun]
    diverged: list[FinishedRun]
    left_out: list[tuple[Path, str]]


def select_runs(paths: Sequence[Path]) -> Selection:
    read, left_out = _read_each_once(paths)
    selection = Selection([], [], left_out)
    if not read:
        return selection
    candidates = [run for run in read if not run.diverged] or read
    counts = Counter(_task(run) for run in candidates)
    reference = max(candidates, key=lambda run: counts[_task(run)])
    firsts: dict[Any, FinishedRun] = {}
    for run in read:
        identity = frozenset(run.settings.items()), seeds_of(run.config)
        if _task(run) != _task(reference):
            left_out.append((run.folder, _other_task(run, reference)))
        elif (first := firsts.setdefault(identity, run)) is not run:
            left_out.append((run.folder, f"it repeats the settings and the seed of {first.folder}."))
        elif run.diverged:
            left_out.append((run.folder, "it diverged: its last validation loss is not finite."))
            selection.diverged.append(run)
        else:
            selection.runs.append(run)
    return selection


def _task(run: FinishedRun) -> frozenset[Any]:
    """The settings that decide what a validation result means."""
    return frozenset((path, value) for path, value in run.settings.items() if path[0] in ("data", "loss"))


def _other_task(run: FinishedRun, reference: FinishedRun) -> str:
    path = min(path for path, _ in _task(run) ^ _task(reference))
    ours, theirs = (clipped(one.settings.get(path, "not set"), 80) for one in (run, reference))
    what = "other data" if path[0] == "data" else "another loss"
    return f"it has {what}: {'.'.join(path)} is {ours} there, and {theirs} in {reference.folder}."


def _read_each_once(paths: Sequence[Path]) -> tuple[list[FinishedRun], list[tuple[Path, str]]]:
    runs, left_out = [], []
    seen: dict[str, Path] = {}
    for folder in _folders(paths):
        if (real := os.path.realpath(folder)) in seen:
            left_out.append((folder, f"it is the same run as {seen[real]}, which is given before it."))
            continue
        seen[real] = folder
        try:
            runs.append(_read(folder))
        except (ValueError, OSError) as error:
            left_out.append((folder, describe_error(error)))
    return runs, left_out


def _folders(paths: Sequence[Path]) -> Iterator[Path]:
    """Each path, or the folders in it if it is no run but holds some."""
    for path in paths:
        try:
            inside = [one for one in path.iterdir() if one.is_dir()] if path.is_dir() and not is_run(path) else []
            holds_runs = any(map(is_run, inside))
        except OSError:  # reading it as a run gives the reason
            holds_runs = False
        if holds_runs:
            yield from sorted(inside, key=lambda one: (len(one.name), one.name))  # runs/9 before runs/10
        else:
            yield path


def _read(folder: Path) -> FinishedRun:
    if not folder.is_dir():
        raise ValueError("it is a file, not a run's folder." if folder.exists() else "there is no such folder.")
    if not (folder / CONFIG).exists() and not is_run(folder):
        raise ValueError(f"it is not a run of regrow train: it has no {CONFIG} and no {METRICS}.")
    if not any((folder / name).exists() for name in (MODEL, PICTURE)):
        raise ValueError(f"it has not finished: it has no {MODEL}. Wait for it, or continue it with --resume.")
    try:
        return _results(folder)
    except (ValueError, OSError) as error:
        raise ValueError(f"it is damaged. {describe_error(error)}") from None


def _results(folder: Path) -> FinishedRun:
    config, saved_step = _config_and_step(folder)
    path = folder / METRICS
    rows = read_metrics(path)
    steps = rows[-1]["step"] if rows else 0
    trained = [row["step"] for row in rows if "loss" in row and row["step"]]
    has_every_step = len(trained) == steps > 0 and trained == list(range(1, steps + 1))
    has_ended = has_every_step and "val_loss" in rows[-1]
    # A run that diverged has no checkpoint of its last step.
    if not has_ended or (saved_step not in (None, steps) and rows[-1]["val_loss"] is not None):
        raise ValueError(f"{path} lacks some of the run's steps.")
    curves: dict[str, dict[int, float]] = {key: {} for key in (*VALIDATION, "sparsity")}
    for key, curve in curves.items():
        for row in rows:
            if row.get(key) is None:
                continue
            if type(row[key]) not in (int, float) or not abs(row[key]) < 1e300:
                raise ValueError(f"{path} has {row[key]!r:.30} as the {key} of step {row['step']}.")
            curve[row["step"]] = float(row[key])
    sparsity = [0.0, *curves.pop("sparsity").values()][-1]
    return FinishedRun(folder, config, settings_of(config), steps, curves, sparsity)


def _config_and_step(folder: Path) -> tuple[Config, int | None]:
    """The run's config and last step. The checkpoint is asked first, since ``config.yaml`` may have been edited."""
    path = folder / CHECKPOINT
    if not path.exists():
        config = load_config(folder / CONFIG)
        return config, None if config["callbacks"] else config["steps"]  # a callback may stop a run early
    checkpoint, config = read_run_checkpoint(path, mapped=True)
    return config, checkpoint["step"]
