"""The examples, the docstrings and the code on the pages all run."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests import stand_ins

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def run_example(name, monkeypatch, *arguments):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    names = runpy.run_path(str(ROOT / "docs" / "examples" / name), run_name="__main__")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    return names


@pytest.mark.slow
def test_the_compiled_step(monkeypatch):
    names = run_example("compiled_rigl.py", monkeypatch)
    assert names["accuracy"] > 0.93
    assert (names["kept"], names["state"]["updates"]) == (947, 14)


@pytest.mark.slow
def test_the_sweep(monkeypatch, tmp_path):
    results = run_example("sweep.py", monkeypatch, tmp_path / "sweep.png")["results"]
    assert results.numel() == 32
    assert results[0].min() > 90 > results[-1].max()
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


WITH_CODE = [page for page in PAGES if "```python" in page.read_text() and page.name != "stacks.md"]  # see tests/stacks
PERCENTAGE = re.compile(r"(\d+\.\d)%")


def blocks(page, kind):
    return "\n".join(re.findall(rf"```{kind}\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.usefixtures("time_by_work")
@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_of_a_page(page, monkeypatch, tmp_path, capsys):
    """It runs on tiny stand-ins, without a download. A tutorial that needs none prints what it quotes."""
    code = blocks(page, "python")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    if "from_pretrained(" in code:
        stand_ins.save_pretrained()
    names = {"__name__": "page", **stand_ins.given_names()}
    exec(code, names)
    if page.name == "train-sparse.md":
        printed, quoted = (text.split() for text in (capsys.readouterr().out, blocks(page, "text")))
        assert PERCENTAGE.sub("%", str(printed)) == PERCENTAGE.sub("%", str(quoted))
        found, expected = ([float(one) for one in PERCENTAGE.findall(str(text))] for text in (printed, quoted))
        assert len(expected) == 3 and found == pytest.approx(expected, abs=2)
    elif page.name == "smaller-and-faster.md":
        assert names["report"].speedup > 1.9 and names["accuracy"](names["loaded"]) == names["accuracy"](names["small"])
    elif page.name == "prune-a-trained-model.md":
        assert names["answer"].shape[1] > 5 and (names["model"].model.layers[0].mlp.up_proj.weight == 0).sum() == 8192


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_manual_is_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 24_000
