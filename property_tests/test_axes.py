"""Every pattern holds on a layer's true axes. Only the layer's Jacobian says which inputs reach which outputs."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from regrow import pure
from regrow.stateful import sparsify

pytestmark = pytest.mark.filterwarnings("ignore:The pattern 'channels'", "ignore:No weight is left")
KINDS = ["linear", "grouped", "depthwise", "transposed", "stacked"]


class Stack(nn.Module):
    """Layers side by side in one parameter, whose dimensions are stored in any ``order`` of "s", "o" and "i"."""

    def __init__(self, order, **sizes):
        super().__init__()
        self.order, self.experts = order, nn.Parameter(torch.empty([sizes[letter] for letter in order]))
        stack, outputs, inputs = map(order.index, "soi")
        self.sparsity_axes = {"experts": pure.Axes(outputs, inputs, stack)}

    def forward(self, x):
        return torch.einsum(f"{self.order},si->so", self.experts, x)


@st.composite
def layers(draw, kind):
    """A layer, an input's shape, and the counts of stacked layers, groups, and outputs and inputs of a group."""
    outputs, inputs = (draw(st.sampled_from([2, 3, 4, 6, 8])) for _ in range(2))
    if kind == "linear":
        return nn.Linear(inputs, outputs), (inputs,), (1, 1, outputs, inputs)
    count, kernel = draw(st.integers(1, 4)), draw(st.integers(1, 3))
    if kind == "stacked":
        order = "".join(draw(st.permutations("soi")))
        return Stack(order, s=count, o=outputs, i=inputs), (count, inputs), (count, 1, outputs, inputs)
    if kind == "depthwise":
        outputs, inputs = draw(st.integers(1, 2)), 1
    # With these lengths, each weight is one entry of the Jacobian.
    cls, length = (nn.ConvTranspose1d, 1) if kind == "transposed" else (nn.Conv1d, kernel)
    layer = cls(count * inputs, count * outputs, kernel, groups=count)
    return layer, (count * inputs, length), (1, count, outputs, inputs)


def connections(layer, shape, sizes):
    """Which input reaches which output, as ``(layers, groups, outputs, inputs, kernel)``."""
    stack, groups, outputs, inputs = sizes
    jacobian = torch.autograd.functional.jacobian(layer, torch.zeros(shape)) != 0
    parts = stack * groups
    jacobian = jacobian.reshape(parts, outputs, -1, parts, inputs, math.prod(shape) // (parts * inputs))
    own = torch.stack([jacobian[part, :, :, part] for part in range(parts)])
    assert own.sum() == jacobian.sum()
    return own.transpose(2, 3).reshape(stack, groups, outputs, inputs, -1)


def fits(pattern, sizes):
    _, groups, outputs, inputs = sizes
    match pattern:
        case pure.NOfM():
            return inputs % pattern.m == 0
        case pure.Blocks():
            return outputs % pattern.rows == inputs % pattern.columns == 0
        case pure.OutputGroups() | pure.InputGroups():
            return groups * (outputs if type(pattern) is pure.OutputGroups else inputs) % (pattern.num_groups or 1) == 0
    return True


def assert_holds(pattern, connected, sparsity):
    stack, groups, outputs, inputs, kernel = connected.shape

    def kept_of(count):
        return max(count - math.floor(sparsity * count + 0.5), 1)

    if isinstance(pattern, pure.NOfM):
        assert (connected.unflatten(3, (-1, pattern.m)).sum(4) == pattern.n).all()
    elif isinstance(pattern, pure.OutputGroups | pure.InputGroups):
        each = connected.sum((3, 4) if type(pattern) is pure.OutputGroups else (2, 4)).flatten(1)
        runs = each.reshape(stack, pattern.num_groups or each.shape[1], -1).sum(2)
        assert (runs == kept_of(connected.numel() // runs.numel())).all()
    else:
        whole = {pure.Channels(): (1, inputs)}
        rows, columns = whole.get(pattern) or (pattern.rows, pattern.columns)
        blocks = connected.reshape(stack * groups, outputs // rows, rows, inputs // columns, columns, kernel)
        assert torch.equal(blocks.any((2, 4, 5)), blocks.all((2, 4, 5)))
        assert blocks.all((2, 4, 5)).sum() == kept_of(blocks.all((2, 4, 5)).numel())


small, runs = st.integers(1, 3), st.none() | st.integers(1, 4)
PATTERNS = st.one_of(
    st.sampled_from([pure.NOfM(1, 2), pure.NOfM(2, 4), pure.NOfM(2, 3)]),
    st.builds(pure.Blocks, small, small),
    st.just(pure.Channels()),
    st.builds(pure.OutputGroups, runs),
    st.builds(pure.InputGroups, runs),
)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=2 * settings().max_examples)
@given(st.data(), PATTERNS, st.sampled_from(["static", "gmp", "set", "rigl"]), st.floats(0.1, 0.9), st.integers(0, 99))
def test_a_pattern_holds_on_the_true_axes_or_is_refused(kind, data, pattern, algorithm, sparsity, seed):
    layer, shape, sizes = data.draw(layers(kind))
    torch.manual_seed(seed)
    for param in layer.parameters():
        nn.init.uniform_(param, 1, 2)
    config = {"algorithm": algorithm, "pattern": pattern, "sparsity": pattern.sparsity or sparsity}
    config.update({} if algorithm == "static" else {"update": {"steps": [1, 2]}})
    config.update({"drop_fraction": 0.5} if algorithm in ("set", "rigl") else {})
    inner = torch.optim.SGD(layer.parameters(), lr=0.01)
    if not fits(pattern, sizes):
        with pytest.raises(ValueError, match="does not fit"):
            sparsify(layer, inner, config)
        return
    optimizer = sparsify(layer, inner, config)
    assert_holds(pattern, connections(layer, shape, sizes), sparsity)
    for _ in range(3):  # the last step makes no update, and moves the grown weights off zero
        for param in layer.parameters():
            param.grad = -0.1 - torch.rand_like(param)
        optimizer.step()
    assert_holds(pattern, connections(layer, shape, sizes), sparsity)
