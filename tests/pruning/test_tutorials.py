"""The tutorials print what their pages quote."""

import re
from pathlib import Path

import pytest

TUTORIALS = Path(__file__).parents[2] / "docs" / "tutorials"
PERCENTAGE = re.compile(r"(\d+\.\d)%")


@pytest.mark.parametrize("name", ["prune-a-trained-model.md", "smaller-and-faster.md"])
def test_the_quoted_output_holds_within_two_points(name, monkeypatch, tmp_path, capsys):
    page = (TUTORIALS / name).read_text()
    code, quoted = ("".join(re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL)) for kind in ("python", "text"))
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "page"})
    printed = capsys.readouterr().out
    assert PERCENTAGE.sub("%", printed) == PERCENTAGE.sub("%", quoted)
    found, expected = ([float(number) for number in PERCENTAGE.findall(text)] for text in (printed, quoted))
    assert expected and found == pytest.approx(expected, abs=2)
