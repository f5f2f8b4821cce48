"""``compression_curve`` gives what ``compress`` would for each goal, from one ranking. Time is made up here."""

from unittest import mock

import pytest
import torch

from regrow import compress, compression_curve
from regrow.stateful.pruning.units import UnitCalibration
from tests.pruning.test_compress import QUICK, mlp, rows

pytestmark = pytest.mark.usefixtures("time_by_work")


def size_of_outputs(model):
    assert not model.training and not torch.is_grad_enabled()
    return model(rows()[0]).abs().mean()


def test_each_point_is_the_result_of_compress_and_the_units_are_ranked_once():
    model = mlp()
    with mock.patch.object(UnitCalibration, "rank", autospec=True, side_effect=UnitCalibration.rank) as rank:
        curve = compression_curve(model, rows(), [4, 10**6, 1.5, 4.0], evaluate=size_of_outputs, progress=False)
    assert rank.call_count == 1 and (list(curve.reports), curve.out_of_reach) == ([1.5, 4], (10**6,))
    assert model.training and all(map(torch.equal, model.parameters(), mlp().parameters()))
    with torch.no_grad():
        assert curve.scores[1] == size_of_outputs(model.eval())
        for speedup, report in curve.reports.items():
            small, expected = compress(model, rows(), speedup=speedup, **QUICK)
            assert report == expected and curve.scores[speedup] == size_of_outputs(small)
    lines = str(curve).splitlines()
    assert lines[0].split()[-1] == "score" and lines[-2].split()[0] == "4x" and lines[-1] == "1e+06x is out of reach."


@pytest.mark.parametrize("evaluate", [None, size_of_outputs])
def test_the_picture_has_the_scores_or_else_the_agreement(evaluate, tmp_path):
    curve = compression_curve(mlp(), rows(), [2], evaluate=evaluate, progress=False)
    figure, report = curve.plot(tmp_path / "curve.png"), curve.reports[2]
    values = [curve.scores[1], curve.scores[2]] if evaluate else [1, report.agreement]
    assert figure.axes[0].lines[0].get_xydata().T.tolist() == [[1, report.speedup], values]
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speedups": 2}, "list of numbers"),
        ({"speedups": []}, "list of numbers"),
        ({"speedups": [2, "3"]}, "speedup"),
        ({"speedups": [2, 1]}, "must be above 1"),
        ({"speedups": [10**6]}, "cannot reach"),
        ({"evaluate": 0.9}, "must be a function"),
        ({"evaluate": lambda model: "good"}, "must return one number"),
    ],
)
def test_bad_input_is_refused_before_the_ranking(settings, message, monkeypatch):
    monkeypatch.delattr(UnitCalibration, "rank")
    with pytest.raises((TypeError, ValueError), match=message):
        compression_curve(mlp(), rows(), **settings)
