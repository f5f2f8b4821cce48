"""Imports point one way, and the library needs only torch."""

import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LEVELS = ["regrow.pure", "regrow.stateful", "regrow.stateful.sparsity", "regrow.stateful.training"]
ABOVE_SPARSITY = [Path("stateful/__init__.py"), Path("stateful/compact.py")]
SOURCES = sorted(path.relative_to(ROOT) for folder in ("pure", "stateful") for path in (ROOT / folder).rglob("*.py"))


def level(module):
    return max(index for index, prefix in enumerate(LEVELS) if f"{module}.".startswith(f"{prefix}."))


def test_imports_point_one_way():
    assert SOURCES
    for path in SOURCES:
        package = ".".join(["regrow", *path.parent.parts])
        own = 2 if path in ABOVE_SPARSITY else level(package)
        for node in ast.walk(ast.parse((ROOT / path).read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                module = resolve_name("." * node.level + (node.module or ""), package)
                assert all(level(f"{module}.{alias.name}") <= own for alias in node.names), (path, module)


@pytest.mark.parametrize("package", ["regrow.pure", "regrow.stateful", "regrow.stateful.training"])
def test_all_lists_what_exists(package):
    module = __import__(package, fromlist=["__all__"])
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_training_with_the_library_needs_only_torch():
    script = """
import sys
sys.modules.update(dict.fromkeys(["numpy", "yaml", "safetensors", "sklearn", "matplotlib", "tqdm"]))
import torch
import regrow.pure
from regrow.stateful import Adam, sparsify
model = torch.nn.Linear(4, 4)
optimizer = sparsify(model, Adam(model.parameters()), {"algorithm": "set", "sparsity": 0.5, "update": {"freq": 1}})
model(torch.ones(4)).sum().backward()
optimizer.step()
print(int(optimizer.masks()["weight"].sum()))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "8\n"
