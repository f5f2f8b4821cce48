"""The picture of a run: loss, sparsity, churn, and one mask before and after."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from ...pure.masks.positions import is_kept
from ..host.figures import STYLE, percent, titled_figure, use_log_scale

Rows = Sequence[Mapping[str, Any]]

_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_KEPT, _GROWN, _PRUNED = "#16324f", "#f07f13", "#f3f5f7"
_MAX_PIXELS = 1024


def draw_summary(rows: Rows, masks: tuple[str, Tensor, Tensor] | None, title: str, held_out: str) -> Figure:
    """Draw the rows of a metrics file and, for a sparse run, a layer's name with its first and last mask."""
    with matplotlib.rc_context(STYLE):
        figure = titled_figure(title, (12, 6.2) if masks else (7, 4.5))
        if masks is None:
            _draw_loss(figure.subplots(), rows, held_out)
            return figure
        top, bottom = figure.subfigures(2, squeeze=False, height_ratios=[1.15, 1]).flat
        loss, sparsity, churn = top.subplots(1, 3, sharex=True)
        _draw_loss(loss, rows, held_out)
        _draw_layers(sparsity, churn, rows)
        name, first, last = masks
        before, after = bottom.subplots(1, 2)
        _draw_mask(before, f"{name} before", first, first)
        _draw_mask(after, f"{name} after", last, first)
        labels = {"kept, as at the start": _KEPT, "grown": _GROWN, "pruned": _PRUNED}
        handles = [Patch(facecolor=color, edgecolor="0.6", label=label) for label, color in labels.items()]
        figure.legend(handles=handles, loc="outside lower center", ncols=3)
        return figure


def corner_of(positions: Tensor, shape: torch.Size) -> Tensor:
    """The mask of as many first rows and columns as there are pixels, from a sparse layer's positions."""
    width = shape[1:].numel()
    rows, columns = torch.arange(min(shape[0], _MAX_PIXELS)), torch.arange(min(width, _MAX_PIXELS))
    return is_kept((rows[:, None] * width + columns).view(-1), positions).view(len(rows), len(columns))


def _series(rows: Rows, key: str) -> tuple[list[int], list[float]]:
    points = [row for row in rows if row.get(key) is not None]
    return [row["step"] for row in points], [row[key] for row in points]


def _draw_loss(axes: Axes, rows: Rows, held_out: str) -> None:
    steps, losses = _series(rows, "loss")
    val_steps, val_losses = _series(rows, "val_loss")
    smooth_losses = _smoothed(losses)
    axes.plot(steps, losses, color=_COLORS[0], alpha=0.15, linewidth=0.6)
    axes.plot(_smoothed(steps), smooth_losses, color=_COLORS[0], label="training")
    axes.plot(val_steps, val_losses, color=_COLORS[1], marker="." if len(val_steps) < 20 else "", label=held_out)
    if losses and min(losses + val_losses) > 0 and max(smooth_losses) > 20 * min(smooth_losses):
        use_log_scale(axes)
    axes.set(title="Loss", xlabel="step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.grid(alpha=0.25)
    axes.legend()


def _smoothed(values: Sequence[float]) -> list[float]:
    """The means of about 60 equal stretches of ``values``."""
    width = max(len(values) // 60, 1)
    return [statistics.fmean(values[start : start + width]) for start in range(0, len(values), width)]


def _draw_layers(sparsity: Axes, churn: Axes, rows: Rows) -> None:
    keys = dict.fromkeys(key for row in rows for key in row if key.startswith("sparsity/"))
    names = [key.removeprefix("sparsity/") for key in keys]
    few = len(names) <= len(_COLORS)
    lines = {}

    def draw_sparsity(key: str, label: str, **style: Any) -> None:
        steps, values = _series(rows, key)
        if steps:
            (lines[label],) = sparsity.step([*steps, rows[-1]["step"]], [*values, values[-1]], where="post", **style)

    for index, name in enumerate(names):
        color = _COLORS[index] if few else "0.65"
        draw_sparsity(f"sparsity/{name}", name if few else "each layer", color=color)
        churn.plot(*_series(rows, f"churn/{name}"), color=color, marker=".", markersize=4, linewidth=1)
    draw_sparsity("sparsity", "all sparse layers", color="black", linestyle="--", linewidth=1)
    if lines:
        sparsity.legend(lines.values(), lines.keys(), ncols=2)  # by hand, or a name that starts with "_" is left out
    sparsity.set(title="Sparsity", ylim=(-0.02, 1.02))
    churn.set(title="Churn: kept weights that an update grew")
    if not any(value for name in names for value in _series(rows, f"churn/{name}")[1]):
        churn.set_ylim(0, 1)
        churn.text(0.5, 0.5, "no weight was grown", transform=churn.transAxes, ha="center", color="0.4")
    churn.set_ylim(bottom=0)
    for axes in (sparsity, churn):
        axes.set_xlabel("step")
        axes.yaxis.set_major_formatter(percent)
        axes.grid(alpha=0.25)


def _draw_mask(axes: Axes, title: str, mask: Tensor, first: Tensor) -> None:
    mask, first = (torch.atleast_2d(tensor.cpu()).flatten(1) for tensor in (mask, first))
    sparsity = 1 - int(mask.sum()) / max(mask.numel(), 1)
    labels = ["input", "output"]
    if mask.shape[0] > mask.shape[1]:
        mask, first, labels = mask.T, first.T, labels[::-1]
    height, width = mask.shape
    axes.set(title=f"{title}: {sparsity:.1%} sparse", xlabel=labels[0], ylabel=labels[1])
    if not mask.numel():
        return
    size = min(height, _MAX_PIXELS), min(width, _MAX_PIXELS)
    image = torch.zeros(*size, 3)
    for where, color in ((mask & first, _KEPT), (mask & ~first, _GROWN), (~mask, _PRUNED)):
        share = torch.nn.functional.adaptive_avg_pool2d(where[None].float(), size)[0]
        image += share[..., None] * torch.tensor(to_rgb(color))
    interpolation = "nearest" if width <= 400 and height <= 200 else "antialiased"
    axes.imshow(image.clamp(0, 1).numpy(), extent=(0, width, height, 0), aspect="auto", interpolation=interpolation)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[:].set_visible(False)
