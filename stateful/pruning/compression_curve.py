"""``compression_curve``: what each speed-up costs a model, from one calibration."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from ...pure.checks import check_number
from ...pure.config.sparsity_config import Filter
from ..host.extras import require
from ..host.table import table_lines
from .compression_report import Compression
from .compressor import Settings, compressing
from .evaluation import check_evaluate, evaluated
from .planning import Goal

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class CompressionCurve:
    """What :func:`~regrow.stateful.compression_curve` returns. Print it as a table, or :meth:`plot` it.

    Attributes:
        reports: For each speed-up that was asked for and can be reached, the report of its result.
        scores: What ``evaluate`` returned for each of those, and under 1 for the model itself. Without it, nothing.
        out_of_reach: The other speed-ups.

    Example:
        >>> from regrow.stateful import CompressionCurve
        >>> CompressionCurve({}, {}, (8.0,)).out_of_reach
        (8.0,)
    """

    reports: dict[float, Compression]
    scores: dict[float, float]
    out_of_reach: tuple[float, ...]

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Return a matplotlib figure of the scores, or else the agreement, against the measured speed-up.

        Given a ``path``, it also saves the picture, in the format of the suffix. This needs the ``train`` extra.
        """
        require("CompressionCurve.plot", "matplotlib")
        import matplotlib

        from ..host.figures import STYLE, percent, titled_figure

        speedups = [1, *(report.speedup for report in self.reports.values())]
        values = list(self.scores.values()) or [1, *(report.agreement for report in self.reports.values())]
        name, form = ("score", "{:.4g}") if self.scores else ("agreement", "{:.1%}")
        change = f"from {form.format(values[0])} to {form.format(values[-1])}"
        with matplotlib.rc_context(STYLE):
            figure = titled_figure(f"At {speedups[-1]:.1f} times the speed, the {name} goes {change}", (7.5, 4))
            axes = figure.subplots()
            axes.plot(speedups, values, marker="o")
            for point in zip(speedups, values, strict=True):
                axes.annotate(form.format(point[1]), point, xytext=(4, 5), textcoords="offset points")
            axes.set(xlabel="Measured speed-up", ylabel=name.capitalize())
            axes.xaxis.set_major_formatter("{x:g}×")
            if not self.scores:
                axes.yaxis.set_major_formatter(percent)
            axes.margins(0.08, 0.12)
            axes.grid(alpha=0.25)
            if path is not None:
                figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        rows = [["1x", "1.00x", "1.000", "1.000", "100.0%"]]
        for goal, report in self.reports.items():
            shares = (f"{after / before:.3f}" for before, after in (report.multiply_adds, report.parameters))
            rows.append([f"{goal:g}x", f"{report.speedup:.2f}x", *shares, f"{report.agreement:.1%}"])
        head = ["asked for", "measured", "multiply-adds", "parameters", "agreement"]
        if self.scores:
            head.append("score")
            rows = [[*row, f"{score:.5g}"] for row, score in zip(rows, self.scores.values(), strict=True)]
        return "\n".join([*table_lines([head], rows), *(f"{goal:g}x is out of reach." for goal in self.out_of_reach)])


def compression_curve(
    model: nn.Module,
    batches: Any,
    speedups: Sequence[float] = (1.5, 2, 3, 4),
    *,
    evaluate: Callable[[nn.Module], Any] | None = None,
    steps: int = 0,
    exclude: Filter | None = None,
    multiple_of: int | None = None,
    portable: bool = False,
    progress: bool = True,
) -> CompressionCurve:
    """Measure what each of several speed-ups costs, to choose the goal of :func:`~regrow.stateful.compress`.

    The units are ranked once. Each result is then built, measured and dropped. ``model``, ``batches``, ``steps``,
    ``exclude``, ``multiple_of``, ``portable`` and ``progress`` are as for ``compress``, but by default there is no
    recovery. See :doc:`/guides/compress`.

    Args:
        speedups: The goals. If even the least is out of reach, that is a ``ValueError``.
        evaluate: A function from a model to one number, such as its accuracy on your test data. It runs in evaluation
            mode, without gradients.

    Example:
        >>> from torch import nn
        >>> from regrow.stateful import compression_curve
        >>> model = nn.Sequential(nn.Linear(4, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 2))
        >>> curve = compression_curve(model, torch.randn(2048, 4).split(1024), [2, 4])  # doctest: +SKIP
        >>> figure = curve.plot("curve.png")  # doctest: +SKIP
    """
    if not isinstance(speedups, Sequence) or not speedups:
        raise ValueError(f"speedups is {speedups!r}, but must be a list of numbers, such as [1.5, 2, 4].")
    if evaluate is not None:
        check_evaluate(evaluate)
    goals = {one: Goal.of(one, None) for one in sorted(float(check_number("speedup", one)) for one in speedups)}
    reports, scores = {}, {}
    settings = Settings(steps, exclude, multiple_of, portable, progress)
    with compressing(model, batches, goals[min(goals)], settings) as compressor:
        if evaluate is not None:
            scores[1.0] = evaluated(model, evaluate)
        for speedup, goal in goals.items():
            if compressor.can_reach(goal):
                small, reports[speedup], _ = compressor.compressed(goal)
                if evaluate is not None:
                    scores[speedup] = evaluated(small, evaluate)
    return CompressionCurve(reports, scores, tuple(speedup for speedup in goals if speedup not in reports))
