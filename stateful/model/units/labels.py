"""The labels of every tensor in a model's calls. ``ties`` says what a label is."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ....pure.torch_private import tree_leaves
from .ties import Operand, Ties


@dataclass
class Axis:
    """One dimension of a parameter or a buffer, with a label for each index. ``groups`` is as in ``Slices``."""

    labels: Tensor
    groups: int = 1
    roles: set[str] = field(default_factory=set)


class Weight(NamedTuple):
    """A tensor that is the parameter ``name``, perhaps cast or ``transposed``."""

    name: str
    transposed: bool = False


class Labels:
    """What the rules of the operators read and write.

    Attributes:
        of: the labels of each tensor that has some.
        weights: the tensors that are a parameter of several dimensions.
        axes: by a tensor's name and a dimension, those that were reached.
        balanced: the channels of each grouped convolution, as labels of the shape ``(groups, channels of one)``.
        heads: the labels that came out of an attention.
        fixed: the weights that were used in a way that allows no other shape, each with the reason.
        grids: labels that vary along several dimensions, each with the reason to give if that ties them all.
        tables: the rows of each embedding.
        used: the names of the tensors that some operator has read.
        handled: for each module, the labels of the tensors that its own code has had in hand.
        lone_keys: by place, the labels of attention over one key. ``None`` once that attention has had more.
        operator, place, module: the operator that is being followed, and where the model calls it.
    """

    def __init__(self, model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
        """``tensors`` are the parameters and buffers that may lose indices."""
        self.ties, self.place, self.module = Ties(), "the model", model
        self.used: set[str] = set()
        self.handled: dict[nn.Module, list[Tensor]] = defaultdict(list)
        self.lone_keys: dict[str, Tensor | None] = {}
        self.axes: dict[tuple[str, int], Axis] = {}
        self.balanced: list[Tensor] = []
        self.heads: list[Tensor] = []
        self.fixed: dict[str, str] = {}
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.of, self.weights = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self.grids: list[tuple[Tensor, str]] = []
        self.tables: dict[str, Tensor] = {}
        self.operator = ""
        for name, tensor in tensors.items():
            long = [dim for dim, size in enumerate(tensor.shape) if size > 1]
            if len(long) == 1:  # a bias, a gain or a statistic, with an entry for each unit
                self.of[tensor] = self.axis(name, long[0]).reshape(tensor.shape)
            if tensor.dim() > 1 and isinstance(tensor, nn.Parameter):
                self.weights[tensor] = Weight(name)

    def pin(self, tensors: Iterable[Any], why: str) -> None:
        """Keep all units that ``tensors`` depend on."""
        for tensor in tensors:
            if isinstance(tensor, Tensor) and tensor in self.of:
                self.ties.pin(self.of[tensor], why)
            if isinstance(tensor, Tensor) and tensor in self.weights:
                self.fixed.setdefault(self.weights[tensor].name, why)

    def handle(self, tensors: Iterable[Any]) -> None:
        """Note that the running module has ``tensors`` in hand."""
        self.handled[self.module] += [self.of[one] for one in tensors if isinstance(one, Tensor) and one in self.of]

    def count_keys(self, result: Tensor, keys: int) -> None:
        """Note that ``result`` comes from a softmax over so many keys. With one, it ignores the scores."""
        if keys > 1:
            self.lone_keys[self.place] = None
        elif result in self.of:
            self.lone_keys.setdefault(self.place, self.of[result])

    def finish(self) -> None:
        """Settle what had to wait for the end.

        A tensor can only lose whole slices, so where units still lie along several dimensions, the longest decides.
        """
        for labels, why in self.grids:
            self.ties.tie_along(labels, sorted(self.ties.varying(labels), key=labels.size)[:-1], why)
        for (name, _), axis in self.axes.items():
            if name in self.fixed:
                self.ties.pin(axis.labels, self.fixed[name])
        for place, heads in self.lone_keys.items():
            if heads is not None:
                self.ties.pin(heads, f"the example gives {place} only one key, which is too few to test its heads")
        for name, rows in self.tables.items():
            self.ties.pin(rows, f"they are the rows of the table {name!r}")

    @property
    def here(self) -> str:
        """The operator and its place, for a reason."""
        return f"{self.operator.lstrip('_')} in {self.place}"

    def axis(self, name: str, dim: int, role: str | None = None, groups: int = 1) -> Tensor:
        """The labels along a dimension of a parameter or a buffer, which hereby gets ``role``."""
        if (name, dim) not in self.axes or self.axes[name, dim].groups != groups:
            if (name, dim) in self.axes:
                self.fixed.setdefault(name, f"{name!r} is used with several numbers of groups")
            self.axes[name, dim] = Axis(self.ties.new(self._shapes[name][dim] * groups), groups)
        self.axes[name, dim].roles |= {role} if role else set()
        return self.axes[name, dim].labels

    def read(self, tensor: Tensor) -> Tensor | None:
        """The labels of an argument that is no layer's weight."""
        if tensor in self.weights and tensor not in self.of:
            self.pin([tensor], f"{self.here} uses the weight itself")
        return self.of.get(tensor)

    def write(self, result: Any, labels: Tensor | None) -> None:
        """Give each tensor of an operator's ``result`` these labels."""
        for tensor in tree_leaves(result):
            if labels is not None and isinstance(tensor, Tensor) and tensor.numel():
                self.of[tensor] = labels

    def mixed(self, tensor: Tensor, dims: Iterable[int]) -> Tensor | None:
        """The labels of ``tensor``, where the operator mixes or picks its entries along ``dims``."""
        labels = self.read(tensor)
        return None if labels is None else self.ties.tie_along(labels, dims, f"{self.here} works across them")

    def operand(self, tensor: Tensor) -> Operand:
        """``tensor``, as an argument of an operator that broadcasts."""
        labels = self.read(tensor)
        if labels is None and tensor.layout == torch.strided:  # an expanded constant is broadcast all the same
            return Operand(
                None, [size if step else 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
            )
        return Operand(labels, tensor.shape)

    def per_channel(self, vector: Tensor, trailing: int) -> Operand:
        """``vector``, as it applies to a tensor with so many dimensions after its channels."""
        labels, shape = self.read(vector), (vector.numel(), *[1] * trailing)
        return Operand(None if labels is None else labels.reshape(-1, *shape[1:]), shape)

    def combined(self, operands: Sequence[Operand]) -> Tensor | None:
        """The labels of an entry-by-entry result."""
        return self.ties.broadcast(operands, f"{self.here} joins them with a tensor of fixed size")

    def whole(self, tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """A label for each entry. Those of a constant are pinned."""
        if (labels := self.read(tensor)) is None:
            labels = self.ties.new(1)[0]
            self.ties.pin(labels, f"{self.here} joins them with a tensor of fixed size")
        return labels.expand(tensor.shape if shape is None else shape).contiguous()
