"""Read the results in run folders, and sort out the runs that cannot be compared. No code from a config is run."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ..training.loggers import read_metrics
from .config import load_config, read_run_checkpoint
from .config_keys import FREE_ON_RESUME
from .config_values import Config, KeyPath, resolve_shares
from .environment import without_secrets
from .messages import clipped, describe_error
from .run_folder import CHECKPOINT, CONFIG, METRICS, MODEL, PICTURE, is_run
from .sparsity_section import split_seeds

VALIDATION = ("val_accuracy", "val_loss")
Settings = dict[KeyPath, str]
"""Each value is text, and two values are the same setting exactly if their texts are equal."""

# The strings that need no quotes: a name, an absolute path, a percentage, or a pattern such as 2:4.
_PLAIN = re.compile(r"(?!(true|false|null|nan|inf)$)[^\W\d][\w./:*@ -]*(?<! )|/[\w./-]*|[\d.]+%|\d+[:x]\d+")


@dataclass(frozen=True)
class FinishedRun:
    """``curves`` has the finite losses and validation metrics, by step. ``sparsity`` is the last one logged."""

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

    def check_is_no_repeat_of(self, other: "FinishedRun") -> None:
        """A repeat would shrink the spread. Only the losses show whether the seed of the masks had an effect."""
        if (self.settings, self.config["seed"]) != (other.settings, other.config["seed"]):
            return
        if split_seeds(self.config["sparsity"])[1] == split_seeds(other.config["sparsity"])[1]:
            raise ValueError(f"it repeats the settings and the seed of {other.folder}.")
        if self.curves["loss"] == other.curves["loss"]:
            raise ValueError(f"it repeats every loss of {other.folder}: sparsity.seed had no effect. Vary seed.")


class Selection(NamedTuple):
    """The runs to compare, those that would be if they had not diverged, and the reason for each one left out."""

    runs: list[FinishedRun]
    diverged: list[FinishedRun]
    left_out: list[tuple[Path, str]]


def select_runs(paths: Sequence[Path]) -> Selection:
    read: list[FinishedRun] = []
    selection = Selection([], [], [])
    for folder in _folders(paths):
        try:
            run = _read(folder)
            for earlier in read:
                run.check_is_no_repeat_of(earlier)
            read.append(run)
        except (ValueError, OSError) as error:
            selection.left_out.append((folder, describe_error(error)))
    candidates = [run for run in read if not run.diverged] or read
    counts = Counter(map(_task, candidates))
    reference = max(candidates, key=lambda run: counts[_task(run)], default=None)
    for run in read:
        if reference and _task(run) != _task(reference):
            selection.left_out.append((run.folder, _other_task(run, reference)))
        elif run.diverged:
            selection.left_out.append((run.folder, "it diverged: its last validation loss is not finite."))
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


def _folders(paths: Sequence[Path]) -> Iterator[Path]:
    """Each path, or the folders in it if it is no run but holds some."""
    for path in paths:
        inside = list(path.glob("*/"))
        if not is_run(path) and any(map(is_run, inside)):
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
    curves: dict[str, dict[int, float]] = {key: {} for key in ("loss", *VALIDATION, "sparsity")}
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


def settings_of(config: Config) -> Settings:
    """Leave out the seeds and what does not affect results, and spell what is left in one way."""
    ignored = ["seed", *FREE_ON_RESUME]
    if not config["callbacks"]:  # a callback may act on validation results, as early stopping does
        ignored.append("validate_every")
    sparsity, _ = split_seeds(config["sparsity"])
    kept = {key: value for key, value in config.items() if key not in ignored} | {"sparsity": sparsity}
    return dict(_flattened(resolve_shares(without_secrets(kept), None), ()))


def _flattened(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(value, dict) and path[-1:] != ("distribution",):  # the order of a budget's globs matters
        for key, item in value.items():
            yield from _flattened(item, (*path, str(key)))
    elif isinstance(value, list) and (path == ("callbacks",) or any(isinstance(item, dict) for item in value)):
        for index, item in enumerate(value):
            yield from _flattened(item, (*path, str(index)))
    elif value is not None or "args" in path:  # elsewhere, null is the same as leaving the key out
        yield path, _text(value)


def _text(value: Any) -> str:
    """Much as YAML's flow style writes it. A string that could be taken for anything else is quoted."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_text(key)}: {_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return value if isinstance(value, str) and _PLAIN.fullmatch(value) else repr(value)
