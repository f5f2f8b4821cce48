"""Imports point one way, no module uses another's private names, and the library needs only torch."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = sorted(path.relative_to(ROOT) for folder in ("pure", "stateful") for path in (ROOT / folder).rglob("*.py"))
TREES = {".".join(("regrow", *path.with_suffix("").parts)): ast.parse((ROOT / path).read_text()) for path in SOURCES}
# A module may import from its own line and those above. It belongs to the longest name that it starts with.
LEVELS = [
    ["pure"],
    ["stateful.inplace"],
    ["stateful.host", "stateful.schedules"],
    ["stateful.files.migrations"],
    ["stateful.optimizers"],
    ["stateful.layers"],
    ["stateful.files"],
    ["stateful.model"],
    ["stateful.sparsity"],
    ["stateful.pruning"],
    ["stateful.__init__"],
    ["stateful.training"],
    ["stateful.cli", "stateful.training.__main__", "stateful.top_level"],
]
TORCH_PRIVATE = ("regrow.pure.torch_private", "regrow.stateful.host.torch_private")
NOT_PRIVATE = {"_asdict", "_fields", "_replace"}  # of a NamedTuple


def level(module):
    prefixes = {f"regrow.{name}.": index for index, names in enumerate(LEVELS) for name in names}
    return prefixes[max((prefix for prefix in prefixes if f"{module}.".startswith(prefix)), key=len)]


def imports_of(module):
    for_types = [
        node for node in TREES[module].body if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test)
    ]
    for node in (node for top in TREES[module].body if top not in for_types for node in ast.walk(top)):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            for alias in node.names:
                choices = [f"{source}.{alias.name}", f"{source}.{alias.name}.__init__", source, f"{source}.__init__"]
                yield next(choice for choice in choices if choice in TREES)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NOT_PRIVATE


def foreign_private_names(tree):
    """The private names that a module imports, or uses as attributes without defining them itself."""
    nodes = list(ast.walk(tree))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"}
    used = [node.attr for node in attributes if node.attr not in own]
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            used += [part for path in paths for part in path.split(".")]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            used += (
                [node.args[1].value] if isinstance(node.args[1], ast.Constant) and node.args[1].value not in own else []
            )
    return sorted(set(filter(is_private, used)))


def questions_of_kind(tree):
    """Where a module names a kind of weight, or looks at what tells the kinds apart."""
    kinds = ("MaskedWeight", "CompressedWeight", "SparseLayer", "SparseLinear", "MaskedLayer", "CompressedLayer")
    names = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node.id in kinds]
    tells = (*kinds, "layer", "resizable")
    return names + [node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr in tells]


def test_imports_point_one_way():
    graph = {module: set(imports_of(module)) for module in TREES}
    assert len(graph) > 100
    assert [(module, used) for module in graph for used in graph[module] if level(used) > level(module)] == []
    TopologicalSorter(graph).prepare()  # raises if there is a cycle


def test_no_module_uses_anothers_private_names():
    found = {module: foreign_private_names(tree) for module, tree in TREES.items() if module not in TORCH_PRIVATE}
    assert {module: names for module, names in found.items() if names} == {}
    sample = "from a import _b\nfrom c._d import e\nx._f\ngetattr(x, '_g')\nself._own = 1\ny._own"
    assert foreign_private_names(ast.parse(sample)) == ["_b", "_d", "_f", "_g"]


def test_nothing_asks_which_kind_of_weight_it_has():
    drivers = [module for module in TREES if module.startswith(("regrow.stateful.sparsity", "regrow.stateful.optim"))]
    assert len(drivers) > 20
    assert [(module, found) for module in drivers if (found := questions_of_kind(TREES[module]))] == []
    calls = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.Call)]
    checks = [ast.unparse(call.args[1]) for call in calls if ast.unparse(call.func) in ("isinstance", "issubclass")]
    assert [check for check in checks if "Masked" in check or "Compressed" in check] == []
    assert questions_of_kind(ast.parse("isinstance(w, MaskedWeight) or w.info.layer")) == ["MaskedWeight", "layer"]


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
