"""Accuracy against measured speed, from the last table of ``compress distilbert``."""

import matplotlib

from regrow.stateful.host.figures import STYLE, titled_figure

LINES = {
    "Torch-Pruning, in torch": ("peer", "0.55"),
    "compress, in torch": ("torch", "#0072b2"),
    "compress, then int8 in ONNX Runtime": ("ONNX Runtime, int8", "#e69f00"),
    "compress, then freeze": ("frozen", "#009e73"),
}


def draw(rows, path):
    """Each row has a goal, a form, a score and a speed-up, as text. Of the peer's forms, the more accurate counts."""
    points = {}
    for goal, form, score, speedup in sorted(rows, key=lambda row: float(row[2].partition("%")[0])):
        point = float(speedup.removesuffix("×")), float(score.partition("%")[0])
        points.setdefault(form.removesuffix("-inner"), {})[goal] = point
    dense = points["peer"]["dense"] = points["torch"]["dense"]
    goal = max(points["torch"], key=points["torch"].get)
    (speedup, accuracy), (_, peer) = points["torch"][goal], points["peer"][goal]
    title = f"DistilBERT at {speedup:.1f}× its speed keeps {accuracy}% of {dense[1]}%. Torch-Pruning keeps {peer}%"
    with matplotlib.rc_context(STYLE):
        figure = titled_figure(title, (8.6, 4))
        axes = figure.subplots()
        axes.axhline(dense[1], color="0.3", linestyle=":", linewidth=1)
        for label, (form, color) in LINES.items():
            axes.plot(*zip(*sorted(points[form].values()), strict=True), marker="o", color=color, label=label)
            axes.plot(*points[form]["dense"], marker="o", markersize=8, color=color, markerfacecolor="white")
        axes.set(xlabel="Measured speed-up over dense float32 in torch. Open dots are unpruned", xscale="log")
        axes.set(ylabel="Accuracy on SST-2, without labels or training")
        axes.set_xticks([tick for tick in (1, 1.5, 2, 3, 4, 6, 8, 12, 16) if tick < axes.get_xlim()[1]])
        axes.minorticks_off()
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.yaxis.set_major_formatter("{x:g}%")
        axes.grid(alpha=0.25)
        axes.legend(loc="lower left")
        figure.savefig(path, metadata={"Software": None})
