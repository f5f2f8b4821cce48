"""Compiled and portable steps give the same bits, on any number of threads, and touch nothing beside their tensors."""

import contextlib
import math
import os
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from property_tests.strategies import SPECIAL, fractions, seeds
from regrow import pure, stateful
from regrow.stateful.inplace.tensors import bits, mask_each_, mask_one_
from tests.helpers import assert_same

addresses = pytest.importorskip("regrow.stateful.inplace.compiled.addresses", exc_type=ImportError)

OPTIMIZERS = [
    (stateful.SGD, {}),
    (stateful.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (stateful.Adagrad, {"lr_decay": 0.1}),
    (stateful.Adam, {"betas": (0.3, 0.9), "amsgrad": True, "maximize": True}),
    (stateful.AdamW, {}),
    (stateful.RMSprop, {"centered": True, "momentum": 0.5}),
    (stateful.Lion, {"weight_decay": 0.1}),
    (stateful.NAdam, {"weight_decay": 0.1}),
    (stateful.RAdam, {}),
    (stateful.Adamax, {}),
    (stateful.Adadelta, {"weight_decay": 0.1}),
    (stateful.ASGD, {"t0": 0, "lambd": 0.1}),
    (torch.optim.AdamW, {"foreach": True}),
    (torch.optim.RMSprop, {}),
]
GUARD, MARGIN = 77, 35
LAYOUTS = ["contiguous"] * 3 + ["reversed", "with gaps"]
shapes = st.lists(st.integers(1, 9), min_size=2, max_size=4) | st.sampled_from([[41, 53], [1, 1], [0, 3], [33]])
threads = st.integers(1, 3)


@contextlib.contextmanager
def running(kernels, threads=1):
    """Even a few entries are shared among the threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with mock.patch.dict(os.environ, REGROW_KERNELS=kernels), mock.patch.object(addresses, "_GRAIN", 1):
            yield
    finally:
        torch.set_num_threads(before)


def guarded(values, layout, buffers):
    """A copy of ``values`` in the middle of a buffer of guard values, which joins ``buffers``."""
    step = 2 if layout == "with gaps" else 1
    buffers.append(values.new_full((values.numel() * step + 2 * MARGIN,), GUARD))
    middle = buffers[-1][MARGIN:-MARGIN:step]
    if layout == "reversed":
        return middle.view(values.shape[::-1]).permute(*reversed(range(values.dim()))).copy_(values)
    return middle.view(values.shape).copy_(values)


def spoilt(shape, dtype):
    values = torch.randn(shape, dtype=torch.float64)
    for value in SPECIAL:
        values[torch.rand(shape) < 0.01] = value
    return values.to(dtype)


@pytest.mark.parametrize("storage", ["dense", "masked", "packed"])
@settings(max_examples=settings().max_examples * 2 // 3)
@given(
    st.sampled_from(OPTIMIZERS),
    st.lists(st.tuples(shapes, st.sampled_from(LAYOUTS), st.sampled_from([None, None, *LAYOUTS])), max_size=3),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from([0.9, 0.3, 0.999]),
    threads,
    seeds,
)
def test_a_step(storage, choice, tensors, dtype, sparsity, threads, seed):
    cls, options = choice
    packed = storage == "packed" and issubclass(cls, stateful.Optimizer)
    tensors = [([19, 23], "contiguous", None), *tensors]

    def train():
        torch.manual_seed(seed)
        buffers = []
        model = nn.ParameterList(guarded(torch.randn(shape, dtype=dtype), own, buffers) for shape, own, _ in tensors)
        optimizer = inner = cls(model.parameters(), **options)
        masks = {}
        if storage != "dense":
            config = {"sparsity": sparsity, "seed": seed, "packed": packed}
            optimizer = stateful.sparsify(model, inner, config)
            masks = optimizer.masks()
        for step in range(3):
            inner.param_groups[0]["lr"] = 0.1 / (step + 1)
            for param, (shape, own, other) in zip(model, tensors, strict=True):
                param.grad = guarded(spoilt(shape, dtype), other or own, buffers)
            optimizer.step()
            for name, mask in masks.items():
                assert not bits(model.get_parameter(name).detach())[~mask].any()
                model.get_parameter(name).data.masked_fill_(~mask, math.nan)
            for param, state in inner.state.items() if step == 0 else ():
                layout = "contiguous" if param.is_contiguous() else "reversed"
                state.update({key: guarded(value, layout, buffers) for key, value in state.items() if value.dim()})
        return buffers, optimizer.state_dict()["state"]

    with running("portable"):
        expected = train()
    with running("compiled", threads):
        assert_same(train(), expected)


@given(
    st.lists(st.tuples(shapes, st.lists(st.sampled_from(LAYOUTS), min_size=2, max_size=4)), min_size=1, max_size=3),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.complex128]),
    fractions,
    st.booleans(),
    threads,
    seeds,
)
def test_masking(tensors, dtype, density, one_by_one, threads, seed):
    torch.manual_seed(seed)
    masks, groups, buffers, expected = [], [], [], []
    for shape, (layout, *layouts) in tensors:
        masks.append(guarded(torch.rand(shape) < density, layout, []))
        values = [spoilt(shape, dtype) for _ in layouts]
        groups.append([guarded(*pair, buffers) for pair in zip(values, layouts, strict=True)])
        for one, layout in zip(values, layouts, strict=True):
            guarded(pure.apply_mask(one, masks[-1]), layout, expected)
    with running("compiled", threads):
        if one_by_one:
            for group, mask in zip(groups, masks, strict=True):
                for tensor in group:
                    mask_one_(tensor, mask)
        else:
            mask_each_(groups, masks)
    assert_same(buffers, expected)
