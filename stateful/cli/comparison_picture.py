"""The picture of ``regrow compare``: each group's validation curves, and below them its final results."""

import statistics
import textwrap
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import MaxNLocator

from ..host.figures import STYLE, percent, titled_figure, use_log_scale
from .comparison import Comparison, Group, format_result, mean_and_spread
from .messages import counted

MAX_GROUPS = 40
_COLORS = [color.replace("tab:gray", "black") for color in TABLEAU_COLORS]  # gray is for the groups without a color
_TICK_STEPS = [1, 2, 5, 10]


def draw_comparison(comparison: Comparison) -> Figure:
    """Of many groups, the best are drawn, by the first metric. The very best get a color and curves."""
    metrics = comparison.metrics
    sign = -1 if metrics[0] == "val_accuracy" else 1
    ranked = sorted(comparison.groups, key=lambda group: sign * statistics.fmean(group.finals(metrics[0])))
    shown = sorted(ranked[:MAX_GROUPS], key=attrgetter("number"))
    colored = sorted(ranked[: len(_COLORS)], key=attrgetter("number"))
    colors = {group.number: color for group, color in zip(colored, _COLORS, strict=False)}
    with matplotlib.rc_context(STYLE):
        labels = [_drawable(comparison.label(group)) for group in shown]
        lines = max(label.count("\n") for label in labels) + 1
        heights = [3.1, 0.4 + len(shown) * (0.12 + 0.14 * lines)]  # of the panels, in inches
        figure = titled_figure(_title(comparison, ranked[0]), (12, sum(heights) + 1.5))
        curves, finals = figure.subplots(2, len(metrics), squeeze=False, height_ratios=heights)
        for metric, upper, lower in zip(metrics, curves, finals, strict=True):
            _draw_curves(upper, metric, colored, colors)
            _draw_finals(lower, metric, shown, colors)
            best = "" if len(colored) == len(ranked) else f" of the best {len(colored)} groups"
            upper.set_title(f"{comparison.title(metric).capitalize()}{best}: mean and deviation over seeds")
            lower.set_title(f"Final {comparison.title(metric)}, with a dot for each seed")
        finals[0].set_yticklabels(labels, parse_math=False, usetex=False)
        for group, label in zip(shown, finals[0].get_yticklabels(), strict=True):  # these serve as the legend
            label.set_color(colors.get(group.number, "0.45"))
        return figure


def _title(comparison: Comparison, best: Group) -> str:
    runs = sum(len(group.runs) for group in comparison.groups)
    groups, metric = len(comparison.groups), comparison.metrics[0]
    finding = f"Group {best.number} has the best mean" if groups > 1 else "The"
    result = f"{comparison.title(metric)}: {format_result(metric, best.finals(metric))}"
    cut = f", of which the best {MAX_GROUPS} are shown" if groups > MAX_GROUPS else ""
    return f"{finding} {result} ({counted(runs, 'run')} in {counted(groups, 'group')}{cut})"


def _drawable(label: str) -> str:
    """Escape the characters that the font lacks, and wrap the label."""
    known = get_font(findfont(FontProperties())).get_charmap()
    escaped = "".join(character if ord(character) in known else ascii(character)[1:-1] for character in label)
    return textwrap.fill(escaped, 56, max_lines=3, placeholder=" …")


def _draw_curves(axes: Axes, metric: str, groups: Sequence[Group], colors: dict[int, Any]) -> None:
    drawn: list[float] = []
    for group in groups:
        steps = sorted(set.intersection(*(set(run.curves[metric]) for run in group.runs)))
        points = [mean_and_spread([run.curves[metric][step] for run in group.runs]) for step in steps]
        means = [mean for mean, _ in points]
        low = [mean - (spread or 0) for mean, spread in points]
        high = [mean + (spread or 0) for mean, spread in points]
        color = colors[group.number]
        axes.plot(steps, means, color=color, marker="." if len(steps) < 20 else "")
        axes.fill_between(steps, low, high, color=color, alpha=0.15, linewidth=0)
        drawn += means
    if metric == "val_accuracy":
        axes.yaxis.set_major_formatter(percent)
    elif drawn and 0 < 20 * min(drawn) < max(drawn):
        use_log_scale(axes)
        axes.set_ylim(bottom=min(drawn) / 1.5)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=_TICK_STEPS))
    axes.grid(alpha=0.25)


def _draw_finals(axes: Axes, metric: str, groups: Sequence[Group], colors: dict[int, Any]) -> None:
    for row, group in enumerate(groups):
        values = group.finals(metric)
        color = colors.get(group.number, "0.65")
        mean, spread = mean_and_spread(values)
        axes.errorbar(mean, row, xerr=spread, color=color, marker="|", markersize=11, markeredgewidth=2)
        axes.plot(values, [row] * len(values), "o", color=color, alpha=0.5, markersize=4)
        axes.text(1.02, row, format_result(metric, values), transform=axes.get_yaxis_transform(), va="center", size=8)
    if metric == "val_accuracy":
        axes.xaxis.set_major_formatter(percent)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=_TICK_STEPS))
    axes.set_yticks(range(len(groups)), [""] * len(groups))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.tick_params(axis="y", length=0)
    axes.grid(alpha=0.25)
