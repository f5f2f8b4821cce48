"""Group finished runs by their settings, and write the table of ``regrow compare``."""

import os
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..host.table import table_lines
from .config import held_out_name
from .config_values import KeyPath
from .finished_runs import VALIDATION, FinishedRun, Selection, Settings
from .messages import clipped

_WIDTH = 32  # the most characters of a value


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed. ``values`` has the text of each of the comparison's ``keys``."""

    number: int
    values: list[str | None]
    runs: list[FinishedRun]
    diverged: int

    def finals(self, metric: str) -> list[float]:
        return [value for run in self.runs if (value := run.final(metric)) is not None]


@dataclass(frozen=True)
class Comparison:
    """``keys`` tell the groups apart, ``notes`` name their other differences, and ``metrics`` are those of all runs."""

    keys: list[KeyPath]
    groups: list[Group]
    notes: list[str]
    metrics: list[str]
    held_out: str

    def title(self, metric: str) -> str:
        return f"{self.held_out} {metric.removeprefix('val_')}"

    def label(self, group: Group) -> str:
        """The group's number and settings, each under the shortest end of its path that is clear."""
        pairs = zip(self.keys, group.values, strict=True)
        settings = ", ".join(f"{self._short_name(key)}={value}" for key, value in pairs if value is not None)
        return f"{group.number}: {settings}" if settings else f"group {group.number}"

    def _short_name(self, key: KeyPath) -> str:
        for length in range(1, len(key)):
            ending = key[-length:]
            is_vague = ending[0] in ("type", "target", "init", "final") or ending[0].isdigit()
            if not is_vague and sum(other[-length:] == ending for other in self.keys) == 1:
                return _name(ending)
        return _name(key)


def make_comparison(selection: Selection) -> Comparison:
    by_settings = defaultdict(list)
    for run in selection.runs:
        by_settings[frozenset(run.settings.items())].append(run)
    keys, others = _differences([runs[0].settings for runs in by_settings.values()])
    ordered = sorted(by_settings.values(), key=lambda runs: [_in_order(runs[0].settings.get(key)) for key in keys])
    settings = [runs[0].settings for runs in ordered]
    columns = [_shortened([one.get(key) for one in settings]) for key in keys]
    groups = []
    for index, runs in enumerate(ordered):
        diverged = sum(run.settings == settings[index] for run in selection.diverged)
        groups.append(Group(index + 1, [column[index] for column in columns], runs, diverged))
    metrics = [metric for metric in VALIDATION if all(run.final(metric) is not None for run in selection.runs)]
    return Comparison(keys, groups, _notes(others, settings), metrics, held_out_name(selection.runs[0].config))


def mean_and_spread(values: Sequence[float]) -> tuple[float, float | None]:
    """The mean and the sample standard deviation, which one value does not have."""
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def format_result(metric: str, values: Sequence[float]) -> str:
    mean, spread = mean_and_spread(values)
    if metric == "val_accuracy":
        form = ".2%"
    elif 0.01 <= abs(mean) < 1e4:
        form = ".4f"
    else:
        form = ".3e"
    return f"{mean:{form}}" + ("" if spread is None else f" ± {spread:{form}}")


def format_table(comparison: Comparison) -> str:
    lengths_differ = len({run.steps for group in comparison.groups for run in group.runs}) > 1
    header = ["group", *map(_name, comparison.keys), "seeds", *map(comparison.title, comparison.metrics)]
    header += ["final sparsity", "steps run", "first run"] if lengths_differ else ["final sparsity", "first run"]
    rows = [header]
    for group in comparison.groups:
        row = [str(group.number), *(value or "-" for value in group.values), str(len(group.runs))]
        if group.diverged:
            row[-1] += f" (+{group.diverged} diverged)"
        row += [format_result(metric, group.finals(metric)) for metric in comparison.metrics]
        row.append(f"{statistics.fmean(run.sparsity for run in group.runs):.1%}")
        if lengths_differ:
            row.append(f"{statistics.fmean(run.steps for run in group.runs):.0f}")
        rows.append([*row, clipped(str(group.runs[0].folder), _WIDTH)])
    lines = table_lines(rows, left=len(header))
    if comparison.notes:
        lines += ["", *comparison.notes]
    return "\n".join(lines)


def _notes(paths: Sequence[KeyPath], settings: Sequence[Settings]) -> list[str]:
    """One line for each set of groups that have settings which the others lack."""
    by_groups = defaultdict(list)
    for path in paths:
        if path == ("validate_every",):  # all runs have it, but it is a setting only of those with callbacks
            continue
        numbers = tuple(number for number, one in enumerate(settings, 1) if path in one)
        by_groups[numbers].append(f"{_name(path)}={clipped(settings[numbers[0] - 1][path], _WIDTH)}")
    return [
        f"Only in group{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}: {clipped(', '.join(pairs), 400)}"
        for numbers, pairs in by_groups.items()
    ]


def _name(path: KeyPath) -> str:
    return clipped(".".join(path), 48)


def _shortened(values: Sequence[str | None]) -> list[str | None]:
    """Long values, such as paths, lose what they all start with, so that the part that differs shows."""
    present = [value for value in values if value is not None]
    start = len(os.path.commonprefix(present)) - 8  # noqa: RUF071 (characters are meant)
    if start <= 1 or len(set(present)) == 1 or max(map(len, present)) <= _WIDTH:
        return [value and clipped(value, _WIDTH) for value in values]
    return [value and clipped(f"…{value[start:]}", _WIDTH) for value in values]


def _differences(groups: Sequence[Settings]) -> tuple[list[KeyPath], list[KeyPath]]:
    """Return the settings that tell the groups apart, and those that some groups lack and the rest agree on."""
    paths = list(dict.fromkeys(path for group in groups for path in group))
    values = {path: {group.get(path) for group in groups} for path in paths}
    labels = [path for path in paths if len(values[path] - {None}) > 1]

    def count_distinct(chosen: Sequence[KeyPath]) -> int:
        return len({tuple(group.get(path) for path in chosen) for group in groups})

    others: list[KeyPath] = []
    for path in paths:
        if len(values[path]) != 2 or None not in values[path]:
            continue
        if count_distinct([*labels, path]) > count_distinct(labels):
            labels.append(path)
        else:
            others.append(path)
    return labels, others


def _in_order(value: str | None) -> tuple[int, float, str]:
    """A sort key that puts missing values first, then numbers by size, then the rest."""
    if value is None:
        return 0, 0, ""
    if re.fullmatch(r"-?\d+(\.\d*)?(e[-+]\d+)?%?", value):
        return 1, float(value.rstrip("%")), ""
    return 2, 0, value
