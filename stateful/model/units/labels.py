"""The labels of every tensor in a model's calls. ``ties`` says what a label is."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ....pure.torch_private import tree_leaves
from ..transformers.conventions import HEAD_COUNTS
from .head_counts import stored
from .sharing import Sharing
from .ties import Operand, Ties


@dataclass
class Axis:
    """One dimension of a parameter or a buffer, with a label for each index. ``groups`` is as in ``Slices``."""

    labels: Tensor
    groups: int = 1
    roles: set[str] = field(default_factory=set)


class Weight(NamedTuple):
    """A tensor that is the parameter ``name``, perhaps cast or ``transposed``, or some of its experts."""

    name: str
    transposed: bool = False


class Cut(NamedTuple):
    """A ``piece`` of the labels ``whole``, along ``dim``, and why their units may have to stay."""

    whole: Tensor
    piece: Tensor
    dim: int
    why: str


class Labels:
    """What the rules of the operators read and write. ``tensors`` are the parameters and buffers that may shrink."""

    def __init__(self, model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
        self.ties = Ties()
        self.of = WeakIdKeyDictionary()  # the labels of each tensor that has some
        self.weights = WeakIdKeyDictionary()  # the Weight of each tensor that is a parameter of several dimensions
        self.axes: dict[tuple[str, int], Axis] = {}  # those that were reached, by a tensor's name and a dimension
        self.fixed: dict[str, str] = {}  # the weights whose use allows no other shape, each with the reason
        self.balanced: list[Tensor] = []  # each grouped convolution's channels, as (groups, channels of one)
        self.heads: list[Tensor] = []  # the labels that came out of an attention
        self.sharing = Sharing(self.ties)
        self.cuts: list[Cut] = []
        self.grids: list[tuple[Tensor, str]] = []  # labels that vary along several dimensions, and why they may stay
        self.tables: dict[str, Tensor] = {}  # the labels of each embedding's tokens
        self.stacks: set[str] = set()  # the parameters whose first dimension numbers experts
        self.aligned: set[str] = set()  # those of them that grouped_mm may multiply by
        self.used: set[str] = set()  # the names of the tensors that some operator has read
        self.seen: dict[nn.Module, list[Tensor]] = defaultdict(list)  # the labels that each module's own code has met
        self._single_keys: dict[str, Tensor | None] = {}  # by place, attention's labels while it has had only one key
        self._shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.operator = ""  # the operator that is being followed,
        self.module = model  # the module that calls it,
        self.place = "the model"  # and what a message calls that module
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

    def note_seen(self, tensors: Iterable[Any]) -> None:
        """Note that the running module's own code has access to ``tensors``."""
        self.seen[self.module] += [self.of[one] for one in tensors if isinstance(one, Tensor) and one in self.of]

    def count_keys(self, result: Tensor, keys: int) -> None:
        """Note that ``result`` comes from a softmax over so many keys. With one, it ignores the scores."""
        if keys > 1:
            self._single_keys[self.place] = None
        elif result in self.of:
            self._single_keys.setdefault(self.place, self.of[result])

    def note_filled(self, tensor: Tensor) -> None:
        """Note a new tensor with one value throughout. If it has a matrix for each head, its size follows the heads."""
        if tensor.dim() == 4 and tensor.shape[1] in stored(self.module, HEAD_COUNTS).values():
            self.write(tensor, self.ties.new(tensor.shape[1]).reshape(1, -1, 1, 1))

    def note_stack(self, name: str) -> None:
        """Note that ``name`` holds experts, all of which stay."""
        if name not in self.stacks:
            self.stacks.add(name)
            self.ties.pin(self.axis(name, 0), f"{self.here} picks among them")

    def rank(self, name: str) -> int:
        """The number of dimensions of a parameter."""
        return len(self._shapes[name])

    def is_matrix(self, tensor: Tensor) -> bool:
        """Whether ``tensor`` is a parameter of two long dimensions, as it is stored."""
        weight = self.weights.get(tensor)
        return weight is not None and not weight.transposed and self.rank(weight.name) == 2 and tensor not in self.of

    def stacked_bias(self, tensor: Tensor, ndim: int) -> Tensor:
        """The labels of a parameter that has a vector for each expert, for a result of ``ndim`` dimensions."""
        name = self.weights[tensor].name
        self.note_stack(name)
        return self.axis(name, self.rank(name) - 1)[(None,) * (ndim - 1)]

    def finish(self) -> None:
        """Make the ties and pins that depend on all operators having been followed.

        A tensor can only lose whole slices. So units that lie along several dimensions are tied along all but the
        longest. Grouped queries need no such tie, since each key-value head keeps as many.
        """
        self._tie_cuts()
        self.sharing.settle()
        grouped = self.sharing.units()
        for labels, why in self.grids:
            if not self.ties.unit_set(labels) <= grouped:
                self.ties.tie_along(labels, sorted(self.ties.varying(labels), key=labels.size)[:-1], why)
        for (name, _), axis in self.axes.items():
            if name in self.fixed:
                self.ties.pin(axis.labels, self.fixed[name])
        for place, heads in self._single_keys.items():
            if heads is not None:
                self.ties.pin(heads, f"the example gives {place} only one key, which is too few to test its heads")
        for name, rows in self.tables.items():
            self.ties.pin(rows, f"they are the rows of the table {name!r}")

    def _tie_cuts(self) -> None:
        """The code says where a tensor is cut, so its units stay, unless the pieces are queries, keys and values."""
        heads = {unit for labels in self.heads for unit in self.ties.unit_set(labels)}
        attending = heads | self.sharing.units()
        fixed = []
        for cut in self.cuts:
            whole, piece = self.ties.unit_set(cut.whole), self.ties.unit_set(cut.piece)
            if not whole <= attending or piece & heads not in (set(), whole & heads):
                fixed.append(cut)
        for cut in fixed:
            self.ties.tie_along(cut.whole, [cut.dim], cut.why)

    @property
    def here(self) -> str:
        """The operator and its place, for a reason."""
        return f"{self.operator.lstrip('_')} in {self.place}"

    def axis(self, name: str, dim: int, role: str | None = None, groups: int = 1) -> Tensor:
        """The labels along a dimension of a parameter or a buffer, which hereby gets ``role``."""
        axis = self.axes.get((name, dim))
        if axis is not None and axis.groups != groups:
            self.fixed.setdefault(name, f"{name!r} is used with several numbers of groups")
        if axis is None or axis.groups != groups:
            axis = self.axes[name, dim] = Axis(self.ties.new(self._shapes[name][dim] * groups), groups)
        if role is not None:
            axis.roles.add(role)
        return axis.labels

    def read(self, tensor: Tensor) -> Tensor | None:
        """The labels of an argument that is no layer's weight."""
        if tensor in self.weights and tensor not in self.of:
            name, transposed = self.weights[tensor]
            if not transposed and self.rank(name) == tensor.dim() == 3 and tensor.shape[1] == 1:
                return self.stacked_bias(tensor, 3)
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
            unexpanded = [size if step else 1 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
            return Operand(None, unexpanded)
        return Operand(labels, tensor.shape)

    def per_channel(self, vector: Tensor, trailing: int) -> Operand:
        """``vector``, as it applies to a tensor with so many dimensions after its channels."""
        labels = self.read(vector)
        ones = [1] * trailing
        return Operand(None if labels is None else labels.reshape(-1, *ones), (vector.numel(), *ones))

    def combined(self, operands: Sequence[Operand]) -> Tensor | None:
        """The labels of an entry-by-entry result."""
        return self.ties.broadcast(operands, f"{self.here} joins them with a tensor of fixed size")

    def whole(self, tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """A label for each entry. Those of a constant are pinned."""
        if (labels := self.read(tensor)) is None:
            labels = self.ties.new(1)[0]
            self.ties.pin(labels, f"{self.here} joins them with a tensor of fixed size")
        return labels.expand(tensor.shape if shape is None else shape).contiguous()
