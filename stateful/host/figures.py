"""What all pictures share. Importing this needs matplotlib."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

STYLE: Any = {
    "text.parse_math": False,  # a layer's name may hold dollar signs
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "legend.frameon": False,
    "font.size": 9,
}


def titled_figure(title: str, size: tuple[float, float]) -> Figure:
    figure = Figure(figsize=size, dpi=160, layout="constrained")
    figure.suptitle(title, fontsize=13, fontweight="bold", x=0.01, ha="left")
    return figure


def use_log_scale(axes: Axes) -> None:
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")  # the default is math text, which is off


def percent(share: float, _position: object) -> str:
    return f"{100 * share:g}%"
