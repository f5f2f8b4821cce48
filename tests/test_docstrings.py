"""Every public name has a whole docstring, and every example in a docstring runs.

A docstring may leave its arguments, example and paper to another public name. It then says, in its summary or in the
paragraph after it, "See :func:`~regrow.pure.name`", or the same with ``:class:``.
"""

import doctest
import importlib
import inspect
import pkgutil
import re

import pytest
import torch

from docs.public_names import PACKAGES, PUBLIC, VALUE_DOCSTRINGS, VALUES, docstring
from regrow import pure

# What comes from a paper. Rules, their updates and their classes are added below, and so are algorithms.
METHODS = {
    *(f"regrow.pure.{name}" for name in ("make_mask_gmp", "make_mask_set", "make_mask_rigl", "make_mask_n_of_m")),
    *(f"regrow.pure.{name}" for name in ("prune_wanda", "prune_sparsegpt", "prune_admm", "erk_budget", "NOfM")),
    *(f"regrow.stateful.{name}" for name in ("GMP", "SET", "RigL", "prune")),
}
for name, value in PUBLIC.items():
    if isinstance(value, pure.Rule):
        spellings = {name.lower(), f"{name.lower()}_update", name.lower().replace("pure", "stateful")}
        METHODS |= {other for other in PUBLIC if other.lower() in spellings}
    elif isinstance(value, pure.Algorithm):
        METHODS.add(name)


def section(text, *titles):
    return "".join(re.findall(rf"^(?:{'|'.join(titles)}):\n((?: .*\n|\n)+)", text + "\n", re.MULTILINE))


def pointed_to(text):
    """The public names to which the first two paragraphs of ``text`` send the reader."""
    opening = "\n\n".join(text.split("\n\n")[:2])
    return re.findall(r"See\s+:(?:func|class):`~?(regrow\.[\w.]+)`", opening)


def whole_docstring(name):
    """The docstring of ``name`` with those that it points to. A class that points may also rely on its bases."""
    texts = [docstring(name)]
    targets = pointed_to(texts[0])
    assert [target for target in targets if target not in PUBLIC or target == name] == []
    texts += [whole_docstring(target) for target in targets]
    if targets and inspect.isclass(PUBLIC[name]):
        bases = [base for base in PUBLIC[name].__mro__[1:] if base in PUBLIC.values()]
        texts += ["Args:\n" + section(inspect.getdoc(base), "Args") for base in bases]
    return "\n\n".join(texts)


def gaps(text, function):
    """The arguments of ``function`` that ``text`` neither lists, nor names in a sentence."""
    described = re.findall(r"^    \**(\w+):", section(text, "Args", "Attributes"), re.MULTILINE)
    described += re.findall(r"``\**(\w+)``", text.split("Example")[0])
    return [name for name in inspect.signature(function).parameters if name not in (*described, "self", "cls")]


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_a_summary_its_arguments_an_example_and_its_paper(name):
    text, value = whole_docstring(name), PUBLIC[name]
    assert re.match(r".+\.\n\n", text), "a summary of one line"
    assert ">>> " in section(text, "Example", "Examples")
    if name not in VALUES and not (inspect.isclass(value) and issubclass(value, Exception)):
        assert gaps(text, value) == []
    if name in METHODS:
        cited = docstring(name) if inspect.isfunction(value) else text  # a function cannot borrow another's paper
        assert re.search(r"\b(19|20)\d\d\b", section(cited, "References"))


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if inspect.isclass(value)])
def test_the_public_members_of_a_class_are_described(name):
    cls, missing = PUBLIC[name], {}
    ours = [base for base in cls.__mro__[1:] if base in PUBLIC.values() or base.__module__.startswith("torch.")]
    for key, member in vars(cls).items():
        member = getattr(member, "__func__", member)
        if key.startswith("_") or not (inspect.isfunction(member) or isinstance(member, property)):
            continue
        if not member.__doc__:
            missing[key] = [] if any(hasattr(base, key) for base in ours) else ["a docstring"]
        elif inspect.isfunction(member):
            texts = [inspect.getdoc(member), inspect.getdoc(cls)]  # an argument of several methods is described once
            missing[key] = (
                [] if ":meth:" in texts[0] else gaps("\n".join(text.split("Example")[0] for text in texts), member)
            )
    assert {key: value for key, value in missing.items() if value} == {}


def modules():
    inside = [found.name for top in PACKAGES[:2] for found in pkgutil.walk_packages(top.__path__, f"{top.__name__}.")]
    return [*PACKAGES[:2], *(importlib.import_module(name) for name in inside if not name.endswith("__main__"))]


def test_the_examples_run(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    finder, parser, runner = doctest.DocTestFinder(), doctest.DocTestParser(), doctest.DocTestRunner()
    tests = [test for module in modules() for test in finder.find(module, globs={"torch": torch})]
    tests += [parser.get_doctest(text, {"torch": torch}, name, None, 0) for name, text in VALUE_DOCSTRINGS.items()]
    failed = []
    for test in tests:
        torch.manual_seed(0)
        failed += [test.name] if runner.run(test).failed else []
    assert failed == []
    ran = {inspect.cleandoc(test.docstring) for test in tests if test.examples}
    assert [name for name in PUBLIC if ">>> " in docstring(name) and docstring(name) not in ran] == []
    assert list(tmp_path.iterdir()) == []
