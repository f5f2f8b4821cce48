"""For each of torch's operators, how the labels of its arguments become those of its result."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ....pure.torch_private import tree_leaves, tree_map
from ..transformers.layers import is_from_transformers
from .labels import Cut, Labels, Weight
from .ties import Operand, compact

_COPIES = re.compile(
    r"clone|contiguous|to|_to_copy|type_as|detach|alias|(feature_)?(alpha_)?dropout|(empty|zeros|ones|full|randn?)_like"
)
_POINTWISE = re.compile(
    r"hard(swish|sigmoid|tanh|shrink)|soft(plus|shrink)|(leaky_r|[cgrs]|rr)?elu6?|silu|mish|threshold|log_sigmoid"
    r"|copy|fill|zero|where|masked_fill|rsub|floor_divide|bernoulli|normal|uniform"
)
_MOVES = re.compile(
    r"view|_unsafe_view|reshape|(un)?flatten|permute|transpose|t|(un)?squeeze|expand|repeat|stack|pixel_(un)?shuffle"
)
# These work along the dimensions that their second argument names. Without one, along all.
_ALONG = re.compile(
    r"mean|sum|prod|amax|amin|max|min|argmax|argmin|var|std|var_mean|std_mean|logsumexp|any|all"
    r"|_?log_softmax|cumsum|cumprod|flip"
)
_SPATIAL = re.compile(r"(?:\w*_pool|_?upsample_\w+?|(?:reflection|replication)_pad)(\d)d(?:_aa|_with_indices)?")
_TWO_LAST = (-2, -1)


class Call(NamedTuple):
    """One call of an operator. ``shape`` is what its first argument had before it."""

    func: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    shape: torch.Size | None
    result: Any

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def _layer(
    trace: Labels, x: Tensor, inputs: Tensor, outputs: Tensor, bias: Tensor | None, result: Tensor, dim: int
) -> None:
    """A layer reads the channels of ``x`` along ``dim``, which counts from the end, and puts out new ones there."""
    trailing = [1] * (-dim - 1)
    if (labels := trace.read(x)) is None:
        trace.ties.pin(inputs, f"{trace.here} reads them from a tensor of fixed size")
    else:
        others = [other for other in range(x.dim()) if other != x.dim() + dim]
        labels = trace.ties.tie_along(labels, others, f"{trace.here} works along another dimension")
        trace.ties.tie(labels, inputs.reshape(-1, *trailing))
    operands = [Operand(outputs.reshape(*[1] * (result.dim() + dim), -1, *trailing), result.shape)]
    if bias is not None:
        operands.append(trace.per_channel(bias, len(trailing)) if trailing else trace.operand(bias))
    trace.write(result, trace.combined(operands))


def _dense(
    trace: Labels, x: Tensor, weight: Tensor, bias: Tensor | None, result: Tensor, output_dim: int, dim: int = -1
) -> bool:
    """Follow a product with a matrix, whose outputs lie along ``output_dim``, if that matrix is a parameter.

    It may also be a stack of matrices, or be taken from one. ``dim`` is that of the channels of ``x``.
    """
    if weight not in trace.weights or trace.rank(name := trace.weights[weight].name) > 3:
        return False
    first = trace.rank(name) - 2
    if first:
        trace.note_stack(name)
        if "grouped_mm" in trace.operator or is_from_transformers(trace.module):  # that may use it on other inputs
            trace.aligned.add(name)
    outputs = 1 - output_dim if trace.weights[weight].transposed else output_dim
    axes = trace.axis(name, first + 1 - outputs, "inputs"), trace.axis(name, first + outputs, "outputs")
    _layer(trace, x, *axes, bias, result, dim)
    return True


def _computed_weight(trace: Labels, call: Call) -> None:
    trace.pin(call.args, f"the weight of {trace.here} is computed, as under a parametrization")


def _linear(trace: Labels, call: Call) -> None:
    if not _dense(trace, call.args[0], call.args[1], call.argument(2, "bias"), call.result, 0):
        _computed_weight(trace, call)


def _addmm(trace: Labels, call: Call) -> bool:
    return _dense(trace, call.args[1], call.args[2], call.args[0], call.result, 1)


def _matmul(trace: Labels, call: Call) -> bool:
    first, second = call.args
    if _dense(trace, first, second, None, call.result, 1):
        return True
    if min(first.dim(), second.dim()) < 2:
        return False
    if first.dim() == 3 and _dense(trace, second, first, None, call.result, 0, -2):
        return True
    if first in trace.of and second in trace.of:
        return _attend(trace, [first, second], None, call.result)
    rows = Operand(trace.mixed(first, [-1]), (*first.shape[:-1], 1))
    columns = Operand(trace.mixed(second, [-2]), (*second.shape[:-2], 1, second.shape[-1]))
    trace.write(call.result, trace.combined([rows, columns]))
    return True


def _baddbmm(trace: Labels, call: Call) -> bool:
    return _addmm(trace, call) or _attend(trace, call.args[1:3], call.args[0], call.result)


def _grouped_mm(trace: Labels, call: Call) -> bool:
    return _dense(trace, call.args[0], call.args[1], None, call.result, 1)


def _pick(trace: Labels, call: Call) -> bool:
    """Experts that are picked from a stack of weights, or of biases, are followed as if they were all one."""
    x, where = call.args[0], call.argument(1, "dim", 0)
    picks_rows = where in (0, -x.dim()) if type(where) is int else len(where) == 1 and where[0] is not None
    if x not in trace.weights or x in trace.of or not picks_rows or (x.dim() != 3 and not trace.is_matrix(x)):
        if trace.operator != "index":
            _along(trace, call)
        return trace.operator != "index"
    trace.pin(tree_leaves(call.args[1:]), f"{trace.here} takes them as indices")
    trace.note_stack(trace.weights[x].name)
    for result in tree_leaves(call.result):
        if x.dim() == 3 and x.shape[1] > 1:
            trace.weights[result] = trace.weights[x]
        else:
            trace.write(result, trace.stacked_bias(x, result.dim()))
    return True


def _attention(trace: Labels, call: Call) -> None:
    _attend(trace, call.args[:3], call.argument(3, "attn_mask"), call.result)
    trace.count_keys(call.result, call.args[1].shape[-2])


def _softmax(trace: Labels, call: Call) -> None:
    _along(trace, call)
    trace.count_keys(call.result, call.result.size(call.args[1]))


def _attend(trace: Labels, factors: Sequence[Tensor], mask: Tensor | None, result: Tensor) -> bool:
    """Each matrix of a batched product is one unit: a head. The first factor has the queries, or their scores."""
    operands = []
    all_labels = [trace.mixed(factor, _TWO_LAST) for factor in factors]
    queries = all_labels[0]
    for factor, labels in zip(factors, all_labels, strict=True):
        if queries is not None and labels is not None and trace.sharing.add(queries, labels, factor):
            continue
        if labels is not None and min(factor.dim(), result.dim()) > 2 and 1 < labels.shape[-3] < result.shape[-3]:
            labels = labels.repeat_interleave(result.shape[-3] // labels.shape[-3], -3)
        heads = result.shape[-3:-2] if factor.dim() > 2 else ()
        operands.append(Operand(labels, (*factor.shape[:-3], *heads, 1, 1)))
    if mask is not None:
        operands.append(Operand(trace.mixed(mask, _TWO_LAST), (*trace.operand(mask).shape[:-2], 1, 1)))
    if (labels := trace.combined(operands)) is not None:
        trace.heads.append(labels)
    trace.write(result, labels)
    return True


def _convolution(trace: Labels, call: Call) -> None:
    x, weight, bias, _, _, _, transposed, _, groups = call.args[:9]
    if weight not in trace.weights or trace.weights[weight].transposed:
        return _computed_weight(trace, call)
    name = trace.weights[weight].name
    dim = 1 - weight.dim()  # that of the channels, counted from the end
    if groups > 1 and groups == x.shape[dim]:  # depthwise: each channel goes with its filters
        filters = trace.axis(name, 0).reshape(groups, -1)
        inputs = trace.ties.tie(filters, filters[:, :1]).expand(groups, 1)[:, 0]
        outputs = inputs.repeat_interleave(call.result.shape[dim] // groups)
    else:
        first = trace.axis(name, 0, "inputs" if transposed else "outputs")
        second = trace.axis(name, 1, "outputs" if transposed else "inputs", groups)
        inputs, outputs = (first, second) if transposed else (second, first)
        if groups > 1:
            trace.balanced += [first.reshape(groups, -1), second.reshape(groups, -1)]
    return _layer(trace, x, inputs, outputs, bias, call.result, dim)


def _embedding(trace: Labels, call: Call) -> bool:
    if (weight := trace.weights.get(call.args[0])) is None or weight.transposed or trace.rank(weight.name) > 2:
        return False
    trace.pin(call.args[1:2], f"{trace.here} takes them as indices")
    trace.tables[weight.name] = trace.axis(weight.name, 0)
    trace.write(call.result, trace.axis(weight.name, 1, "outputs")[(None,) * (call.result.dim() - 1)])
    return True


def _channelwise(trace: Labels, call: Call) -> None:
    x, *others = call.args
    vectors = [one for one in others if isinstance(one, Tensor)]
    labels = trace.mixed(x, [0, *range(2, x.dim())])
    operands = [Operand(labels, x.shape), *(trace.per_channel(one, max(x.dim() - 2, 0)) for one in vectors)]
    trace.write(call.result, trace.combined(operands))


def _group_norm(trace: Labels, call: Call) -> None:
    """The channels of one of the norm's groups go together."""
    _channelwise(trace, call)
    if (labels := trace.of.get(call.result)) is not None and labels.numel() > 1:
        trace.ties.tie_along(labels.reshape(call.args[1], -1), [1], f"{trace.here} works across them")


def _norm(trace: Labels, call: Call) -> None:
    labels = trace.mixed(call.args[0], range(-len(call.args[1]), 0))
    trace.pin(call.args[1:], f"{trace.here} works across them")
    trace.write(call.result, labels)


def _copy(trace: Labels, call: Call) -> None:
    if call.args[0] in trace.weights and not trace.operator.endswith("like"):
        trace.weights[call.result] = trace.weights[call.args[0]]
        trace.write(call.result, trace.of.get(call.args[0]))
    else:
        trace.write(call.result, trace.read(call.args[0]))


def _pointwise(trace: Labels, call: Call) -> None:
    tensors = [one for one in tree_leaves((call.args, call.kwargs)) if isinstance(one, Tensor)]
    trace.write(call.result, trace.combined([trace.operand(one) for one in tensors]))


def _move(trace: Labels, call: Call) -> bool:
    """The labels move as the entries do."""
    x = call.args[0]
    if isinstance(x, Tensor) and x in trace.weights and _swaps(trace.operator, call.args[1:], x.dim()):
        trace.weights[call.result] = Weight(trace.weights[x].name, not trace.weights[x].transposed)
        trace.write(call.result, trace.of[x].mT if x in trace.of else None)
        return True
    if trace.operator == "unsqueeze" and trace.is_matrix(x) and call.args[1] in (1, -2):
        trace.write(call.result, trace.stacked_bias(x, 3))
        return True
    if isinstance(x, Tensor) and trace.read(x) is None:
        return True
    if any(isinstance(one, torch.dtype) for one in call.args):
        return False
    _moved(trace, call, tree_map(lambda one: trace.whole(one, call.shape), x))
    return True


def _moved(trace: Labels, call: Call, whole: Any) -> None:
    moved = call.func(whole, *call.args[1:], **call.kwargs)
    for tensor, labels in zip(tree_leaves(call.result), map(compact, tree_leaves(moved)), strict=True):
        trace.write(tensor, labels)
        if sum(size > 1 for size in labels.shape) > 1:
            trace.grids.append((labels, f"{trace.here} spreads them over several dimensions"))


def _cat(trace: Labels, call: Call) -> None:
    _moved(trace, call, [trace.whole(one) for one in call.args[0]])
    dim = call.argument(1, "dim", 0) % call.result.dim()
    labels = trace.of.get(call.result)
    if labels is not None and set(trace.ties.varying(labels)) - {dim}:  # the units lie along another dimension
        trace.write(call.result, trace.mixed(call.result, [dim]))


def _split(trace: Labels, call: Call) -> None:
    """Pieces of one size stay so if they all lose the same indices. Unequal ones have their sizes in the code."""
    if len({piece.shape for piece in call.result}) > 1:
        _cut(trace, call, call.argument(2, "dim", 0))
    elif trace.read(call.args[0]) is not None:
        _moved(trace, call, trace.whole(call.args[0]))
        trace.write(call.result, trace.combined([trace.operand(piece) for piece in call.result]))


def _glu(trace: Labels, call: Call) -> None:
    trace.write(call.result, trace.ties.tie(*trace.whole(call.args[0]).chunk(2, call.argument(1, "dim", -1))))


def _slice(trace: Labels, call: Call) -> None:
    """Every second index, as of interleaved gates and values, stays so if they go in pairs."""
    x, dim = call.args[0], call.argument(1, "dim", 0) % call.result.dim()
    step = call.argument(4, "step", 1) if trace.operator == "slice" else 1
    if call.result.shape[dim] * step != x.shape[dim]:
        return _cut(trace, call, dim)
    labels = trace.read(x)
    if labels is not None and step > 1 and labels.shape[dim] > 1:
        runs = labels.unflatten(dim, (-1, step))
        labels = trace.ties.tie_along(runs, [dim + 1], f"{trace.here} works across them").squeeze(dim + 1)
    return trace.write(call.result, labels)


def _cut(trace: Labels, call: Call, dim: int) -> None:
    whole = trace.read(call.args[0])
    if whole is None or whole.shape[dim] == 1:
        trace.write(call.result, whole)
        return
    pieces = call.func(whole, *call.args[1:], **call.kwargs)
    for tensor, piece in zip(tree_leaves(call.result), tree_leaves(pieces), strict=True):
        trace.write(tensor, compact(piece))
        trace.cuts.append(Cut(whole, piece, dim, f"{trace.here} works across them"))


def _pad(trace: Labels, call: Call) -> None:
    dims = {-1 - place // 2 for place, amount in enumerate(call.args[1]) if amount}
    trace.write(call.result, trace.mixed(call.args[0], dims))


def _spatial(trace: Labels, call: Call) -> None:
    dimensions = int(_SPATIAL.sub(r"\1", trace.operator))
    trace.write(call.result, trace.mixed(call.args[0], range(-dimensions, 0)))


def _along(trace: Labels, call: Call) -> None:
    position = 2 if trace.operator in ("roll", "linalg_vector_norm") else 1
    x = call.args[0]
    dims = call.argument(position, "dim", 0 if trace.operator == "unbind" else None)
    if isinstance(dims, Tensor):
        return _pointwise(trace, call)  # the maximum or minimum of two tensors
    if type(dims) is int:
        dims = [dims]
    elif not isinstance(dims, list) or not dims:
        dims = range(x.dim())
    trace.pin(call.args[1:], f"{trace.here} takes them as indices")
    if (labels := trace.mixed(x, dims)) is not None:
        for result in tree_leaves(call.result):
            trace.write(result, labels if result.dim() == x.dim() else labels.squeeze(tuple(dims)))


def _swaps(operator: str, args: Sequence[Any], ndim: int) -> bool:
    """Whether an operator with these further arguments transposes a matrix, or each of a stack."""
    if ndim > 3:
        return False
    if operator == "permute":
        return [dim % ndim for dim in args[0]] == [*range(ndim - 2), ndim - 1, ndim - 2]
    return operator == "t" or (operator == "transpose" and {dim % ndim - ndim for dim in args} == set(_TWO_LAST))


Rule: TypeAlias = Callable[[Labels, Call], bool | None]
_RULES: list[tuple[str | re.Pattern[str], Rule]] = [
    ("linear", _linear),
    ("addmm", _addmm),
    ("matmul|mm|bmm", _matmul),
    ("baddbmm", _baddbmm),
    ("_grouped_mm|grouped_mm_fallback", _grouped_mm),
    ("select|index|index_select|unbind", _pick),
    ("scaled_dot_product_attention", _attention),
    ("_?(safe_)?softmax", _softmax),
    ("_?convolution", _convolution),
    ("embedding", _embedding),
    ("batch_norm|instance_norm|prelu", _channelwise),
    ("group_norm", _group_norm),
    ("layer_norm|rms_norm", _norm),
    ("cat", _cat),
    ("(unsafe_)?(split|split_with_sizes|chunk)", _split),
    ("glu", _glu),
    ("slice|narrow", _slice),
    ("pad|constant_pad_nd", _pad),
    ("roll|linalg_vector_norm", _along),
    (_ALONG, _along),
    (_SPATIAL, _spatial),
    (_COPIES, _copy),
    (_MOVES, _move),
    (_POINTWISE, _pointwise),
]


@cache
def rule_for(func: Any) -> Rule | None:
    """The rule of an operator, or of its in-place form. A rule returns ``False`` for a call that it cannot follow."""
    name = func.overloadpacket.__name__.rstrip("_")
    if func.namespace not in ("aten", "transformers"):
        return None
    pointwise = _pointwise if torch.Tag.pointwise in func.tags else None
    return next((rule for names, rule in _RULES if re.fullmatch(names, name)), pointwise)
