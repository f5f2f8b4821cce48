"""The result of ``sensitivity``."""

import math
import os
import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...pure.checks import check_number
from ...pure.masks.budgets.measured import harm_curve, sparsities_for_total, sparsities_within
from ..host.extras import require
from ..host.table import table_lines

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """The table that :func:`~regrow.stateful.sensitivity` returns, with a row for each layer.

    Print it, :meth:`plot` it, or turn it into a sparsity for each layer with :meth:`distribution`.

    Attributes:
        baseline: What ``evaluate`` returned for the unpruned model.
        sparsities: The sparsities that were tried, in rising order. They are the table's columns.
        values: For each weight's name, what ``evaluate`` returned at each sparsity, with that weight alone pruned.
        sizes: For each weight's name, its number of entries.
        interpolates: Whether :meth:`distribution` may give a layer a sparsity between two that were tried. It is
            false for an N:M pattern.

    Example:
        >>> from regrow.stateful import Sensitivity
        >>> losses = {"robust": (1.0, 1.1), "fragile": (1.2, 5.0)}
        >>> table = Sensitivity(1.0, (0.5, 0.9), losses, sizes={"robust": 100, "fragile": 100})
        >>> table.distribution(tolerance=0.25)
        {'robust': 0.9, 'fragile': 0.5}
    """

    baseline: float
    sparsities: tuple[float, ...]
    values: dict[str, tuple[float, ...]]
    sizes: dict[str, int]
    interpolates: bool = True

    def distribution(self, sparsity: float | None = None, *, tolerance: float | None = None) -> dict[str, float]:
        """Return a sparsity for each weight's name, to use as the ``"distribution"`` of a config. Give one argument.

        A layer's *harm* at a sparsity is the largest distance of its value from the baseline, in either direction, at
        that sparsity or a lower one.

        Args:
            sparsity: The sparsity that all measured weights should have together. Layers are pruned further wherever
                that adds the least harm per weight removed. The measured sparsities must be high enough to reach it.
            tolerance: The most harm that one layer may do, on the scale of ``evaluate``. Each layer gets the highest
                measured sparsity within it, or else 0.
        """
        if (sparsity is None) == (tolerance is None):
            raise TypeError("Give either a sparsity or a tolerance: distribution(0.7) or distribution(tolerance=0.1).")
        if sparsity is None:
            return sparsities_within(self._harms(), self.sparsities, float(check_number("tolerance", tolerance, 0)))
        total = float(check_number("sparsity", sparsity, 0, 1))
        return sparsities_for_total(self._harms(), self.sparsities, self.sizes, total, self.interpolates)

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Return a matplotlib heat map, darker where pruning does more harm. This needs the ``train`` extra.

        Given a ``path``, it also saves the picture, in the format of the suffix.
        """
        require("Sensitivity.plot", "matplotlib")
        import matplotlib

        from ..host.figures import STYLE, titled_figure

        head, *rows = self._cells()
        shades = _shades(list(self._harms().values()))
        longest_name = max(map(len, self.values))
        width = max(1 + 0.085 * longest_name + 0.8 * len(self.sparsities), 5.5)  # in inches
        height = 1.1 + 0.25 * len(rows)
        with matplotlib.rc_context(STYLE):
            figure = titled_figure(f"One layer pruned at a time (unpruned: {self.baseline:.5g})", (width, height))
            axes = figure.subplots()
            axes.imshow(shades, cmap="Oranges", vmin=0, vmax=1, aspect="auto")
            for y, row in enumerate(rows):
                for x, cell in enumerate(row[2:]):
                    axes.text(x, y, cell, ha="center", va="center", color="white" if shades[y][x] > 0.65 else "black")
            axes.set_xticks(range(len(self.sparsities)), head[2:])
            axes.set_yticks(range(len(rows)), list(self.values), parse_math=False, usetex=False)
            axes.tick_params(length=0, labeltop=True, labelbottom=False)
            axes.spines[:].set_visible(False)
            if path is not None:
                figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        head, *rows = self._cells()
        return "\n".join([*table_lines([head], rows, []), f"unpruned: {self.baseline:.5g}"])

    def _harms(self) -> dict[str, list[float]]:
        return {name: harm_curve(values, self.baseline) for name, values in self.values.items()}

    def _cells(self) -> list[list[str]]:
        rows = [[name, f"{self.sizes[name]:,}", *(f"{one:.5g}" for one in row)] for name, row in self.values.items()]
        return [["layer", "weights", *(f"{100 * sparsity:g}%" for sparsity in self.sparsities)], *rows]


def _shades(harms: list[list[float]]) -> list[list[float]]:
    """Shades from 0 to 1. They are logarithmic above the median, or one ruined layer would make the rest look alike."""
    finite = [harm for curve in harms for harm in curve if 0 < harm < math.inf] or [1]
    median = statistics.median(finite)
    darkest = math.log1p(max(finite) / median)
    return [[min(math.log1p(harm / median) / darkest, 1) for harm in curve] for curve in harms]
