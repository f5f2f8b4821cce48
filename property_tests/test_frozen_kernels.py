"""Every kernel of a frozen layer agrees with the definition in torch, with each set of instructions."""

import math
import os
import platform
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from property_tests.strategies import seeds
from regrow.pure.kernels.frozen import packing
from regrow.pure.kernels.frozen.definition import frozen_product, in_float32, in_int8
from regrow.pure.kernels.window import Axis

layers = pytest.importorskip("regrow.pure.kernels.compiled.frozen.layers", exc_type=ImportError)
from property_tests.test_kernels import Guards  # noqa: E402
from regrow.pure.kernels.compiled.frozen import processor  # noqa: E402

# Numba's settings for other processors, and what the kernels then find: AVX2 and VNNI.
PROCESSORS = {
    "avx2": ({"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+popcnt"}, (True, False)),
    "plain": ({"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}, (False, False)),
}
more = settings(max_examples=3 * settings.default.max_examples)


class Case(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None
    packed: packing.Packed
    x: torch.Tensor
    window: list[int] | None
    for_few_rows: bool
    with_amx: bool  # if the processor has it


def values(draw, shape, generator):
    """Normal ones, ones that all round to the ends of int8, ones with outliers, or very small or large ones."""
    normal = torch.randn(shape, generator=generator)
    outliers = torch.where(torch.rand(shape, generator=generator) < 0.01, 1e4 * normal, normal)
    ones = torch.ones(shape)
    return draw(st.sampled_from([normal, normal.sign(), ones, -ones, outliers, 1e-12 * normal, 1e12 * normal]))


@st.composite
def cases(draw):
    generator = torch.Generator().manual_seed(draw(seeds))
    outputs, window, for_few_rows = draw(st.sampled_from([1, 7, 8, 31, 32, 33, 70, 300])), None, False
    if draw(st.integers(0, 2)):
        inputs, for_few_rows = draw(st.sampled_from([1, 3, 4, 17, 64, 255, 256, 257, 700])), draw(st.booleans())
        rows = draw(
            st.sampled_from([1, 2, 3, 4, 9, 65, 250] if for_few_rows else [1, 9, 32, 33, 64, 65, 128, 129, 250])
        )
        shape, x_shape = (outputs, inputs), (rows, inputs)
    else:
        axes = [
            Axis(*(draw(st.integers(*limits)) for limits in ((1, 4), (1, 3), (1, 2), (0, 2), (0, 2)))) for _ in "hw"
        ]
        least = [max(one.dilation * (one.kernel - 1) + 1 - one.before - one.after, 1) for one in axes]
        channels, window = draw(st.sampled_from([1, 3, 4, 10, 37])), [*axes[0], *axes[1]]
        shape = outputs, channels, axes[0].kernel, axes[1].kernel
        x_shape = draw(st.integers(1, 3)), channels, *(size + draw(st.integers(0, 14)) for size in least)
    density = draw(st.sampled_from([0.3, 1.0, 0.02, 0.7, 0.0]))
    weight = values(draw, shape, generator) * (torch.rand(shape, generator=generator) < density)
    x = values(draw, x_shape, generator)
    if draw(st.booleans()):
        x[0] = 0
    bias = torch.randn(outputs, generator=generator) if draw(st.booleans()) else None
    if draw(st.integers(0, 2)):
        packed = in_int8(weight, bias, x.abs().transpose(0, 1).flatten(1).amax(1))
    else:
        packed = in_float32(weight, bias)
    return Case(weight, bias, packed, x, window, for_few_rows, draw(st.booleans()) and processor.HAS_AMX)


def compiled(case, threads=1):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with mock.patch.multiple(layers, _WORK_A_THREAD=1, HAS_AMX=case.with_amx):
            if case.for_few_rows:
                return layers.for_few_rows(case.packed)(case.x)
            return layers.for_many_rows(case.packed, case.window)(case.x)
    finally:
        torch.set_num_threads(before)


def size_of_terms(case):
    """For each output, the sum of the sizes of its terms, which bounds its rounding errors."""
    bias = None if case.bias is None else case.bias.abs()
    return frozen_product(case.x.abs(), in_float32(packing.weight_of(case.packed).abs(), bias), case.window)


@more
@given(cases(), st.integers(2, 5))
def test_kernels_agree_with_the_definition_between_guards_and_on_any_threads(case, threads):
    expected, guards = frozen_product(case.x, case.packed, case.window), Guards()
    x = case.x if case.window is None else case.x.contiguous(memory_format=torch.channels_last)
    floats = {name: guards.copy(getattr(case.packed, name)) for name in ("scales", "input_scales")}
    guarded = case._replace(x=guards.copy(x), packed=case.packed._replace(**floats))
    with (
        mock.patch.object(torch.Tensor, "new_empty", guards.around(torch.Tensor.new_empty)),
        mock.patch.object(layers, "_empty_images", guards.around(layers._empty_images)),
    ):
        actual = compiled(guarded)
    assert ((actual - expected).abs() <= 1e-5 * size_of_terms(case)).all() and actual.shape == expected.shape
    assert guards.are_untouched()
    assert torch.equal(compiled(case, threads), actual)


@given(cases(), st.sampled_from([math.nan, math.inf, -math.inf]), st.integers(0, 10**6))
def test_a_value_that_is_not_finite_gives_nan_in_its_sample_and_no_other(case, special, place):
    x = case.x.clone()
    sample, entry = divmod(place % x.numel(), x[0].numel())
    x[sample].view(-1)[entry] = special
    others = torch.arange(len(x)) != sample
    for run in (compiled, lambda one: frozen_product(one.x, one.packed, one.window)):
        spoiled = run(case._replace(x=x))
        assert spoiled[sample].isnan().all() and torch.equal(spoiled[others], run(case)[others])


@given(cases())
def test_the_definition_is_the_dense_layer_up_to_half_a_step_of_each_factor(case):
    def dense(x, weight, bias=None):
        if case.window is None:
            return functional.linear(x, weight, bias)
        _, stride, dilation, (top, left), (bottom, right) = zip(case.window[:5], case.window[5:], strict=True)
        return functional.conv2d(functional.pad(x, (left, right, top, bottom)), weight, bias, stride, 0, dilation)

    packed, weight = case.packed, packing.weight_of(case.packed)
    assert packing.why_damaged(packed) is None and not weight[case.weight == 0].any()
    bound = 1e-5 * size_of_terms(case)
    if packed.values.dtype == torch.int8:
        steps = packing.along(packed.scales, 0, weight) * packing.along(packed.input_scales, 1, weight)
        assert ((weight - case.weight).abs() <= 0.501 * steps).all()
        factors = packing.along(packed.input_scales, 1, case.x)
        largest = packing.along((case.x * factors).abs().flatten(1).amax(1), 0, case.x)
        bound += dense((0.501 / 127 * largest / factors).expand_as(case.x), weight.abs())
    else:
        assert torch.equal(weight, case.weight)
    assert ((frozen_product(case.x, packed, case.window) - dense(case.x, weight, case.bias)).abs() <= bound).all()


def test_the_kernels_use_the_instructions_that_numba_is_set_to():
    if "REGROW_TEST_PROCESSOR" not in os.environ:
        pytest.skip("this process compiles for its own processor")
    assert PROCESSORS[os.environ["REGROW_TEST_PROCESSOR"]][1] == (processor.HAS_AVX2, processor.HAS_VNNI)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROCESSORS)
def test_the_same_holds_on_another_processor_with_every_index_checked(name):
    if name == "avx2" and not (platform.machine() in ("x86_64", "AMD64") and processor.HAS_AVX2):
        pytest.skip("this processor has no AVX2")
    environment = {**os.environ, **PROCESSORS[name][0], "REGROW_TEST_PROCESSOR": name, "NUMBA_BOUNDSCHECK": "1"}
    stored = "tests/pruning/test_frozen_files.py::test_the_stored_sample_opens_and_gives_its_outputs"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        __file__,
        stored,
        "-k",
        "not another_processor and not dense_layer",
    ]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "4 passed" in result.stdout, result.stdout[-3000:]
