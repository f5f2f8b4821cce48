"""Walks ``regrow.pure.__all__``: a new function fails here until ``calls.py`` has a call of it."""

import copy
import inspect
import os

import pytest
import torch
from torch.func import vmap

from regrow import pure
from tests.helpers import assert_same
from tests.pure.calls import FUNCTIONS, NOT_VMAPPED, PATTERNS, SHAPERS, assert_agree, members, stack


@pytest.fixture(autouse=True)
def strict():
    torch._dynamo.reset()
    torch._C._functorch._set_vmap_fallback_enabled(False)
    yield
    torch._C._functorch._set_vmap_fallback_enabled(True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_is_pure_and_agrees_vmapped(name):
    function, arguments, stacked = members(name, [0, 1, 2])
    untouched, generator = copy.deepcopy((arguments, stacked)), torch.get_rng_state()
    expected = [function(*own) for own in arguments]
    if name not in NOT_VMAPPED:
        assert_agree(vmap(function)(*stacked), stack(expected))
    assert_same((arguments, stacked), untouched)
    assert torch.equal(torch.get_rng_state(), generator)


# A whole step takes up to a minute to compile to C++. test_step.py and the examples do that for four; these are only
# traced, unless REGROW_TEST_BACKEND=inductor. The other functions share graphs, since each graph costs a C++ file.
STEPS = [name for name in FUNCTIONS if name.startswith(("sparse_init", "sparse_update"))]
OTHERS = [name for name in FUNCTIONS if name not in STEPS]
GRAPHS = [(OTHERS[start : start + 10], "inductor") for start in range(0, len(OTHERS), 10)]
GRAPHS += [([name], os.environ.get("REGROW_TEST_BACKEND", "aot_eager")) for name in STEPS]


@pytest.mark.slow
@pytest.mark.parametrize(("names", "backend"), GRAPHS, ids=["-".join(names) for names, _ in GRAPHS])
def test_compiles_once_and_agrees_alone_and_vmapped(names, backend):
    if names == ["sparse_init"] and torch.__version__ < "2.13":
        pytest.skip("this torch cannot trace the frozen dataclasses of sparse_init")
    functions, rounds, expected = {}, [{}, {}, {}], [{}, {}, {}]
    for name in names:
        function, arguments, _ = members(name, [0, 1, 2])
        results = [function(*own) for own in arguments]
        for turn in range(3):
            if " " not in name or backend == "inductor":  # a further recipe is traced under vmap alone
                functions[name] = function
                rounds[turn][name], expected[turn][name] = arguments[turn], results[turn]
            if name not in NOT_VMAPPED:
                key = f"{name} under vmap"
                functions[key] = vmap(function)
                rounds[turn][key], expected[turn][key] = (stack(of[turn:] + of[:turn]) for of in (arguments, results))
    untouched, generator = copy.deepcopy(rounds), torch.get_rng_state()

    @torch.compile(fullgraph=True, backend=backend)
    def call_all(arguments):
        return {key: function(*arguments[key]) for key, function in functions.items()}

    for turn, arguments in enumerate(rounds):
        with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
            for key, result in call_all(arguments).items():
                assert_agree(result, expected[turn][key])
    assert_same(rounds, untouched)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - NOT_VMAPPED))
def test_any_one_argument_may_be_the_batched_one(name):
    function, arguments, stacked = members(name, [0, 1])
    for position in range(len(stacked)):
        if name.startswith("sparse_update") and position in (0, 2):
            continue  # weights and masks belong together

        def vary(value, position=position):
            return function(*arguments[0][:position], value, *arguments[0][position + 1 :])

        assert_agree(vmap(vary)(stacked[position]), stack([vary(own[position]) for own in arguments]))


def test_every_pattern_and_shaper_is_among_the_calls():
    classes = [value for name in pure.__all__ if inspect.isclass(value := getattr(pure, name))]
    concrete = {
        cls for cls in classes if issubclass(cls, pure.Pattern | pure.ScoreShaper) and not inspect.isabstract(cls)
    }
    assert concrete == set(map(type, PATTERNS + SHAPERS))
