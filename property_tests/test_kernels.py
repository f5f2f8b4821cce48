"""Compiled, portable and dense layers agree in outputs and gradients. `make test-bounds` adds Numba's bounds checks."""

import contextlib
import math
import os
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from property_tests.strategies import seeds
from regrow.pure import SparseLayout, sparse_conv2d, sparse_layout, sparse_linear
from regrow.pure.kernels import portable
from regrow.pure.kernels import results as allocation

layers = pytest.importorskip("regrow.pure.kernels.compiled.layers", exc_type=ImportError)
from regrow.pure.kernels.compiled import few_rows, order  # noqa: E402

GUARD = 80  # entries on each side, more than the longest vector
more = settings(max_examples=3 * settings.default.max_examples)


class Case(NamedTuple):
    weight: torch.Tensor
    mask: torch.Tensor
    x: torch.Tensor
    bias: torch.Tensor | None
    options: dict
    wanted: list[bool]  # gradients: of x, of the weights, of the bias
    seed: int
    rounds_gradient: bool = False  # the output's, to bfloat16

    def dense(self, x, weight, bias):
        if weight.dim() == 4:
            return functional.conv2d(x.contiguous(), weight, bias, **self.options)
        return functional.linear(x, weight.T if self.options["transposed"] else weight, bias)

    def sparse(self, x, values, bias, layout):
        if self.weight.dim() == 4:
            return sparse_conv2d(x, values, layout, self.weight.shape[2:], bias, **self.options)
        return sparse_linear(x, values, layout, bias, **self.options)


def stored(tensor, form):
    """The same values in another memory order."""
    if form == "last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    return torch.stack([tensor, tensor], -1)[..., 0] if form == "strided" else tensor


@st.composite
def cases(draw):
    def pair(low, high):
        return draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    seed, dtype = draw(seeds), draw(st.sampled_from([torch.float32, torch.float64]))
    generator, (outputs, inputs) = torch.Generator().manual_seed(seed), pair(1, 40)
    if draw(st.booleans()):
        kernel, options = pair(1, 4), {"stride": pair(1, 3), "padding": pair(0, 3), "dilation": pair(1, 3)}
        if draw(st.integers(0, 4)) == 0:
            options |= {"stride": (1, 1), "padding": "same"}
        padding = (99, 99) if options["padding"] == "same" else options["padding"]
        least = [max(d * (k - 1) + 1 - 2 * p, 1) for k, d, p in zip(kernel, options["dilation"], padding, strict=True)]
        image = [size + extra for size, extra in zip(least, pair(0, 18), strict=True)]
        shape, x_shape = (outputs, inputs, *kernel), (draw(st.integers(0, 19)), inputs, *image)
    else:
        inputs, options = inputs * draw(st.sampled_from([1, 7])), {"transposed": draw(st.booleans())}
        shape = (inputs, outputs) if options["transposed"] else (outputs, inputs)
        x_shape = (draw(st.sampled_from([0, 1, 2, 3, 16, 17, 32, 33, 64, 71, 130])), inputs)
    weight, x, bias = (torch.randn(one, generator=generator, dtype=dtype) for one in (shape, x_shape, (outputs,)))
    mask = torch.rand(shape, generator=generator) < draw(st.sampled_from([0.3, 0.05, 0.9, 1.0, 0.0]))
    if draw(st.booleans()):  # empty rows and columns
        mask[1::3], mask[:, 2::5] = False, False
    x = stored(x, draw(st.sampled_from(["first", "last", "strided"])))
    wanted = draw(st.sampled_from([[True] * 3, [False, True, True], [True, False, False], [False, False, True]]))
    return Case(
        weight * mask, mask, x, bias if not any(wanted[:2]) or draw(st.booleans()) else None, options, wanted, seed
    )


def results(case, function, weight, place=torch.Tensor.detach):
    """The output and the wanted gradients."""
    pairs = zip((case.x, weight, case.bias), case.wanted, strict=True)
    leaves = [None if one is None else place(one).requires_grad_(wanted) for one, wanted in pairs]
    out = function(*leaves)
    up = torch.randn(out.shape, generator=torch.Generator().manual_seed(case.seed)).to(case.x.dtype)
    up = up.bfloat16() if case.rounds_gradient else up
    out.backward(place(stored(up, ["first", "last", "strided"][case.seed % 3])).to(out.dtype))
    return [out.detach(), *(None if one is None else one.grad for one in leaves)]


def sparse_results(case, kernels="compiled", threads=1, cut_small=False, place=torch.Tensor.detach):
    layout = sparse_layout(case.mask.flatten().nonzero()[:, 0], len(case.mask), case.mask[0].numel())
    layout = SparseLayout(*map(place, layout))
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, REGROW_KERNELS=kernels))
        sizes = [(layers, "_WORK_A_THREAD", 1), (few_rows, "_WORK_A_THREAD", 1)]
        sizes += [(order, "_SEGMENT", 3), (order, "_PART", 8), (portable, "_UNFOLDED", 999)] * cut_small
        for module, name, size in sizes:
            stack.enter_context(mock.patch.object(module, name, size))
        stack.callback(layers._make_plan.cache_clear)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        layers._make_plan.cache_clear()
        torch.set_num_threads(threads)
        return results(case, lambda *leaves: case.sparse(*leaves, layout), case.weight[case.mask], place)


@more
@given(cases(), st.booleans())
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_compiled_portable_and_dense_agree(case, cut_small):
    expected = results(case, case.dense, case.weight, lambda tensor: tensor.detach().double())
    expected[2] = None if expected[2] is None else expected[2][case.mask]
    for kernels in ("compiled", "portable"):
        for actual, exact in zip(sparse_results(case, kernels, cut_small=cut_small), expected, strict=True):
            assert (actual is None) == (exact is None)
            if exact is not None:
                scale = exact.abs().max().item() if exact.numel() else 0
                tolerance = 200 * torch.finfo(case.x.dtype).eps * (1 + scale)
                torch.testing.assert_close(actual, exact.to(case.x.dtype), atol=tolerance, rtol=0)


@given(cases(), st.sampled_from(["compiled", "portable"]))
def test_in_bfloat16_only_the_output_and_the_inputs_gradient_are_rounded(case, kernels):
    case = case._replace(weight=case.weight.float(), bias=None if case.bias is None else case.bias.float())
    x = case.x.bfloat16()
    x[:1, :1] = [torch.nan, torch.inf, 3.3e38, 1.0][case.seed % 4]
    halved = sparse_results(case._replace(x=x), kernels)
    expected = sparse_results(case._replace(x=x.float(), rounds_gradient=True), kernels)
    expected[:2] = [None if one is None else one.bfloat16() for one in expected[:2]]
    torch.testing.assert_close(halved, expected, rtol=0, atol=0, equal_nan=True)


@given(cases(), st.integers(2, 5), st.booleans())
def test_results_do_not_depend_on_the_number_of_threads(case, threads, cut_small):
    alone, together = (sparse_results(case, threads=count, cut_small=cut_small) for count in (1, threads))
    torch.testing.assert_close(together, alone, rtol=0, atol=0)


class Guards:
    """Puts memory between guard values, and fills new memory with them: NaN, or an index that is far too large."""

    def __init__(self):
        self.sides = []

    def new(self, shape, dtype):
        size = math.prod(np.atleast_1d(shape).tolist())
        memory = np.full(size + 2 * GUARD, np.nan if np.dtype(dtype).kind == "f" else 2**30, dtype)
        self.sides += [(side, side.copy()) for side in (memory[:GUARD], memory[GUARD + size :])]
        return memory[GUARD : GUARD + size].reshape(shape)

    def zeros(self, shape, dtype):
        array = self.new(shape, dtype)
        array.fill(0)
        return array

    def like(self, tensor):
        flat = torch.from_numpy(self.new(tensor.numel(), tensor.detach().numpy().dtype))
        return flat.as_strided(tensor.shape, torch.empty_like(tensor).stride())

    def copy(self, tensor):
        return self.like(tensor).copy_(tensor).detach()

    def are_untouched(self):
        return all(np.array_equal(side, before, equal_nan=True) for side, before in self.sides)

    def around(self, make):
        return lambda *arguments: self.like(make(*arguments))


@more
@given(cases(), st.booleans())
def test_kernels_read_and_write_nothing_beside_their_memory(case, cut_small):
    expected, guards = sparse_results(case, cut_small=cut_small), Guards()
    guarded_numpy = SimpleNamespace(**vars(np) | {"empty": guards.new, "zeros": guards.zeros})
    with contextlib.ExitStack() as stack:
        for module in (layers, order, few_rows):
            stack.enter_context(mock.patch.object(module, "np", guarded_numpy))
        stack.enter_context(mock.patch.object(allocation, "_empty", guards.around(allocation._empty)))
        stack.enter_context(mock.patch.object(layers, "empty_output", guards.around(layers.empty_output)))
        actual = sparse_results(case, cut_small=cut_small, place=guards.copy)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert guards.are_untouched()


@given(cases(), st.sampled_from([math.nan, math.inf]))
def test_a_sample_that_is_not_finite_spoils_no_other(case, special):
    if len(case.x) > 1:
        x = case.x.clone()
        x[1] = special
        others = torch.arange(len(x)) != 1
        assert torch.equal(sparse_results(case._replace(x=x))[0][others], sparse_results(case)[0][others])
