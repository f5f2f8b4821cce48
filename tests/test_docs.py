"""The examples, the docstrings and the code on the pages all run."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from docs.public_names import PACKAGES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def run_example(name, monkeypatch, *arguments):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    names = runpy.run_path(str(ROOT / "docs" / "examples" / name), run_name="__main__")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    return names


def test_the_compiled_step(monkeypatch):
    names = run_example("compiled_rigl.py", monkeypatch)
    assert names["accuracy"] > 0.93
    assert (names["kept"], names["state"]["updates"]) == (947, 14)


def test_the_sweep(monkeypatch, tmp_path):
    results = run_example("sweep.py", monkeypatch, tmp_path / "sweep.png")["results"]
    assert results.numel() == 32
    assert results[0].min() > 90 > results[-1].max()
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


RUN_ELSEWHERE = {"stacks.md", "prune-a-trained-model.md", "smaller-and-faster.md"}  # by tests/stacks and tests/pruning
WITH_CODE = [page for page in PAGES if "```python" in page.read_text() and page.name not in RUN_ELSEWHERE]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_code_of_a_page(page, monkeypatch, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {"__name__": "page"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_every_public_name_is_in_the_manual():
    text = "".join(page.read_text() for page in PAGES if page.parent.name != "api")
    for name, value in vars(PACKAGES[0]).items():
        if isinstance(value, PACKAGES[0].Rule):  # the manual names each optimizer, and says how its forms are spelled
            text += f" {name} {name.lower()}_init {name.lower()}_update"
    assert [name for package in PACKAGES for name in package.__all__ if not re.search(rf"\b{name}\b", text)] == []
