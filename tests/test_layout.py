"""Imports point one way, the core is pure, no module uses another's private names, and only torch is needed."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import regrow
from tests.purity import side_effects

ROOT = Path(__file__).parents[1]
SOURCES = sorted(path.relative_to(ROOT) for folder in ("pure", "stateful") for path in (ROOT / folder).rglob("*.py"))
TREES = {".".join(("regrow", *path.with_suffix("").parts)): ast.parse((ROOT / path).read_text()) for path in SOURCES}
# A part may import from itself and the parts above it. A module belongs to the longest name that it starts with.
PARTS = [
    "pure",
    "stateful.inplace",
    "stateful.host",
    "stateful.schedules",
    "stateful.files.migrations",
    "stateful.optimizers",
    "stateful.layers",
    "stateful.files",
    "stateful.model",
    "stateful.sparsity",
    "stateful.pruning",
    "stateful.__init__",
    "stateful.training",
    "stateful.cli",
]
# These may import any part, and nothing imports them. The last is installed as regrow itself.
ENTRY_POINTS = ["stateful.training.__main__", "stateful.top_level"]
TORCH_PRIVATE = ("regrow.pure.torch_private", "regrow.stateful.host.torch_private")
NOT_PRIVATE = {"_asdict", "_fields", "_replace"}  # of a NamedTuple
NOT_PRIVATE |= {"_hf_hook", "_get_dtype_plan", "_keys_to_ignore_on_save"}  # of Accelerate and Transformers
NOT_PRIVATE |= {"_getvalue"}  # of the interface for extending Numba


def level(module):
    prefixes = {f"regrow.{name}.": index for index, name in enumerate([*PARTS, *ENTRY_POINTS])}
    matches = [prefix for prefix in prefixes if f"{module}.".startswith(prefix)]
    assert matches, f"{module} is in none of the PARTS"
    return prefixes[max(matches, key=len)]


def imported_names(statements, package):
    """The full name of each module, or name in a module, that ``statements`` import in any way."""
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{source}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (resolve_name(name.value, package) for name in node.args[:1] if isinstance(name, ast.Constant))


def imports_of(module, statements):
    """The modules of regrow that ``statements`` import, as if they stood in ``module``."""
    found = set()
    for name in imported_names(statements, module.rpartition(".")[0]):
        if name.partition(".")[0] == "regrow":
            parent = name.rpartition(".")[0]
            choices = [name, f"{name}.__init__", parent, f"{parent}.__init__", "regrow.stateful.top_level.__init__"]
            found.add(next(choice for choice in choices if choice in TREES))
    return found


def upward_imports(module, tree):
    return sorted(used for used in imports_of(module, tree.body) if level(used) > level(module))


def is_for_types(statement):
    return isinstance(statement, ast.If) and "TYPE_CHECKING" in ast.dump(statement.test)


def names_taken_from_pure():
    """Its public names, and those that the shell imports from it, one by one or with their whole module."""
    found = set(regrow.pure.__all__)
    for module, tree in TREES.items():
        if not module.startswith("regrow.stateful."):
            continue
        for name in imported_names(tree.body, module.rpartition(".")[0]):
            if name.startswith("regrow.pure.") and name in TREES:
                functions = [node.name for node in TREES[name].body if isinstance(node, ast.FunctionDef)]
                found |= {function for function in functions if not is_private(function)}
            elif name.startswith("regrow.pure."):
                found.add(name.rpartition(".")[2])
    return found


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
    assert len(TREES) > 100
    assert [(module, used) for module, tree in TREES.items() for used in upward_imports(module, tree)] == []


def test_no_single_file_of_a_package_has_a_place_of_its_own_in_the_order():
    assert [part for part in PARTS if part.count(".") > 1 and f"regrow.{part}.__init__" not in TREES] == []


@pytest.mark.parametrize(
    "source",
    [
        "from ..stateful import sparsify",
        "from .. import stateful",
        "import regrow.stateful.training",
        "from regrow import sparsify",
        "if TYPE_CHECKING:\n    from ..stateful import Adam",
        "def f():\n    from ..stateful import Adam",
        "importlib.import_module('..stateful', __package__)",
    ],
)
def test_every_kind_of_import_counts(source):
    assert len(upward_imports("regrow.pure.sample", ast.parse(source))) == 1


def test_no_modules_import_each_other_at_run_time():
    graph = {}
    for module, tree in TREES.items():
        graph[module] = imports_of(module, [statement for statement in tree.body if not is_for_types(statement)])
    TopologicalSorter(graph).prepare()  # raises if there is a cycle


def test_at_most_ten_files_lie_beside_the_packages_of_pure():
    files = sorted(path.name for path in (ROOT / "pure").glob("*.py") if path.name != "__init__.py")
    assert len(files) <= 10, files


# What the operator of sparse layers does inside, and no caller can observe.
UNOBSERVABLE = [
    ("pure/kernels/layout.py", "check_layout writes to global state"),  # it remembers which layouts were sound
    ("pure/kernels/portable.py", "import warnings"),  # only to silence torch, which calls its CSR tensors beta
]


def test_pure_has_no_side_effects():
    trees = dict(zip(map(Path.as_posix, SOURCES), TREES.values(), strict=True))
    trees = {path: tree for path, tree in trees.items() if path.startswith("pure/")}
    found = side_effects(trees, names_taken_from_pure())
    assert sorted((one.path, one.what) for one in found) == UNOBSERVABLE, "\n".join(map(str, found))


IMPURE = {
    "import warnings": "import warnings",
    "from logging import getLogger": "from logging",
    "def f(): warn('x')": "calls warn",
    "def f(): print('x')": "calls print",
    "def f(): return torch.rand(3)": "calls torch.rand",
    "def f(): return torch.empty(3).normal_()": "normal_",
    "def f(): torch.manual_seed(0)": "calls torch.manual_seed",
    "def f(): torch.set_num_threads(1)": "calls torch.set_num_threads",
    "def f(): open('x')": "calls open",
    "torch.library.Library('aten', 'IMPL')": "calls torch.library.Library",
    "torch.library.register_vmap('aten::add', g)": "calls torch.library.register_vmap",
    "torch.Tensor.add = g": "patches torch.Tensor.add",
    "def f():\n global n": "global n",
    "def f():\n def g():\n  nonlocal n": "nonlocal n",
    "@functools.cache\ndef f(): ...": "caches f",
    "SEEN = {}\ndef g(): SEEN[0] = 1\ndef f(): g()": "g writes to global state",
    "def f(x): x[0] = 1": "f writes to x",
    "def f(x): x.grad = None": "f writes to x",
    "def f(x): del x['a']": "f writes to x",
    "def f(x): x += 1": "f writes to x",
    "def f(x): x.add_(1)": "f writes to x",
    "def f(x): x.pop('a')": "f writes to x",
    "def f(x): setattr(x, 'a', 1)": "f writes to x",
    "def f(x): torch.add(1, 2, out=x)": "f writes to x",
    "def f(x): torch._foreach_zero_([x])": "f writes to x",
    "def f(x): x['a'].data.view(-1).zero_()": "f writes to x",
    "def f(x): y = x.detach(); y.zero_()": "f writes to x",
    "def f(x): y = dict(x); y['a'] += 1": "f writes to x",
    "def f(x, c):\n if c: x = x.clone()\n x.zero_()": "f writes to x",
    "def f(x, y): return [a.copy_(b) for a, b in zip(x, y)]": "f writes to x",
    "def f(x):\n for name, one in x.items(): one.zero_()": "f writes to x",
    "def g(out): out.zero_()\ndef f(x): g(x[0])": "f writes to x",
    "def g(out): out.zero_()\ndef f(x): return partial(g, x)": "f writes to x",
    "def f(x): x.zero_()\ndef g(): f(torch.ones(1))": "f writes to x",
    "def g(x): x.zero_()\ndef f(): g(torch.ones(1)); return g": "g writes to x",
    "class C:\n def g(self): self.count += 1": "g writes to self",
}
PURE = [
    "def f(x): x = x.clone(); x.add_(1)",
    "def f(x): return (x * 2).add_(x)",
    "def f(x): y = dict(x); y['a'] = 1",
    "def f(x, n: int): n += 1",
    "def f(generator): return torch.rand(3, generator=generator)",
    "def g(out, x): out.copy_(x)\ndef f(x): g(torch.empty_like(x), x)",
    "torch.library.Library('regrow', 'FRAGMENT')",
]


@pytest.mark.parametrize("source", IMPURE)
def test_each_kind_of_side_effect_is_found(source):
    found = side_effects({"pure/sample.py": ast.parse(source)}, used_outside={"f"})
    assert IMPURE[source] in " ".join(map(str, found))


@pytest.mark.parametrize("source", PURE)
def test_a_write_to_what_a_function_made_itself_is_no_side_effect(source):
    assert side_effects({"pure/sample.py": ast.parse(source)}, used_outside={"f"}) == []


def test_a_compiled_kernel_may_fill_only_the_buffer_of_its_operator():
    kernel = {"pure/kernels/compiled/sample.py": ast.parse("def fill(out): out[0] = 1")}
    operator = {"pure/kernels/sample.py": ast.parse("def f(x): fill(torch.empty_like(x))")}
    assert side_effects(kernel | operator, used_outside={"f"}) == []
    assert [found.what for found in side_effects(kernel | operator, {"f", "fill"})] == ["fill writes to out"]


def test_no_module_uses_anothers_private_names():
    found = {module: foreign_private_names(tree) for module, tree in TREES.items() if module not in TORCH_PRIVATE}
    assert {module: names for module, names in found.items() if names} == {}
    sample = "from a import _b\nfrom c._d import e\nx._f\ngetattr(x, '_g')\nself._own = 1\ny._own"
    assert foreign_private_names(ast.parse(sample)) == ["_b", "_d", "_f", "_g"]


def test_nothing_asks_which_kind_of_weight_it_has():
    drivers = [module for module in TREES if module.startswith(("regrow.stateful.sparsity", "regrow.stateful.optim"))]
    drivers = [module for module in drivers if not module.startswith("regrow.stateful.sparsity.weights.")]
    assert len(drivers) > 15
    assert [(module, found) for module in drivers if (found := questions_of_kind(TREES[module]))] == []
    calls = [node for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.Call)]
    checks = [ast.unparse(call.args[1]) for call in calls if ast.unparse(call.func) in ("isinstance", "issubclass")]
    assert [check for check in checks if "Masked" in check or "Compressed" in check] == []
    assert questions_of_kind(ast.parse("isinstance(w, MaskedWeight) or w.info.layer")) == ["MaskedWeight", "layer"]


@pytest.mark.parametrize("package", ["regrow", "regrow.pure", "regrow.stateful", "regrow.stateful.training"])
def test_all_lists_what_exists(package):
    module = __import__(package, fromlist=["__all__"])
    assert [name for name in module.__all__ if not hasattr(module, name)] == []


def test_the_everyday_names_are_the_same_at_run_time_for_type_checkers_and_in_the_manual():
    top_level = TREES["regrow.stateful.top_level.__init__"]
    typed = list(imported_names(next(filter(is_for_types, top_level.body)).body, "regrow"))
    assert {name.rpartition(".")[2] for name in typed} == {*regrow.__all__, "pure", "stateful"} <= set(dir(regrow))
    for full_name in typed:
        package, _, name = full_name.rpartition(".")
        assert getattr(regrow, name) is getattr(sys.modules[package], name)
    page = (ROOT / "docs" / "reference" / "api" / "index.md").read_text("utf-8")
    assert {*re.findall(r"`~(regrow\.[\w.]+)`", page), "regrow.pure", "regrow.stateful"} == set(typed)
    with pytest.raises(AttributeError, match="'regrow' has no attribute 'sparsfy'"):
        _ = regrow.sparsfy


@pytest.mark.slow
def test_training_with_the_library_needs_only_torch_and_the_core_loads_no_shell():
    script = """
import sys
sys.modules.update(dict.fromkeys(["numpy", "yaml", "safetensors", "sklearn", "matplotlib", "tqdm"]))
import torch
import regrow.pure
assert regrow.SparsityWarning and "regrow.stateful" not in sys.modules
from regrow import Adam, sparsify
model = torch.nn.Linear(4, 4)
optimizer = sparsify(model, Adam(model.parameters()), {"algorithm": "set", "sparsity": 0.5, "update": {"freq": 1}})
model(torch.ones(4)).sum().backward()
optimizer.step()
print(int(optimizer.masks()["weight"].sum()))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "8\n"
