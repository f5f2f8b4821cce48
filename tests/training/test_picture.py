import io

import pytest
import torch
from matplotlib.colors import to_rgb
from matplotlib.text import Text

from regrow.stateful.cli.picture import draw_summary


def test_names_stay_text_and_grown_weights_show():
    name = r"_$\broken{$.weight"
    rows = [
        {"step": 0, "sparsity": 0.5, f"sparsity/{name}": 0.5},
        {"step": 1, "loss": 100.0},
        {"step": 2, "loss": None, "val_loss": None},
        {"step": 3, "loss": 0.01, f"churn/{name}": 0.5},
    ]
    first, last = torch.tensor([[True, True, False, False]]), torch.tensor([[True, False, True, False]])
    figure = draw_summary(rows, (name, first, last), "Result", "test")
    figure.savefig(io.BytesIO(), format="png")
    assert name in [text.get_text() for text in figure.findobj(Text)]
    colors = {patch.get_label(): to_rgb(patch.get_facecolor()) for patch in figure.legends[0].get_patches()}
    for pixel, label in zip(
        figure.axes[-1].images[0].get_array()[0], ["kept, as at the start", "pruned", "grown", "pruned"], strict=True
    ):
        assert pixel.tolist() == pytest.approx(colors[label])


def test_a_dense_run_gets_its_loss_alone():
    figure = draw_summary([{"step": 1, "loss": 2.0, "val_loss": 3.0}], None, "Result", "test")
    (axes,) = figure.axes
    assert [list(line.get_ydata()) for line in axes.lines[1:]] == [[2.0], [3.0]]
