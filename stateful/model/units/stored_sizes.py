"""Widths that a module stores and then uses as sizes, as in ``x.split(self.half_width, 1)``.

No example need reach such code, so it is found in the source of the module's class.
"""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping
from functools import lru_cache
from types import CodeType
from typing import Any

from torch import Tensor, nn

from ..roles import is_transposed
from ..transformers.conventions import HEAD_COUNTS, HEAD_WIDTHS, KEY_VALUE_COUNTS, KEY_VALUE_WIDTHS
from .head_counts import stored

_TAKES_SIZES = re.compile(
    r"(tensor_)?split(_with_sizes)?|narrow|view|reshape|unflatten|expand|(new_)?(zeros|ones|empty)"
)
_FUNCTION_OF_A_TENSOR = re.compile(r"torch\.(?!zeros|ones|empty)\w+$")


def stored_sizes(module: nn.Module) -> dict[str, list[int]]:
    """The attributes, each a number or several, that ``module`` uses as sizes. Those of heads have their own rule."""
    of_heads = HEAD_COUNTS + HEAD_WIDTHS + KEY_VALUE_COUNTS + KEY_VALUE_WIDTHS if stored(module, HEAD_COUNTS) else ()
    kind: type = type(module)
    sizes = {}
    for key, value in vars(module).items():
        entries = list(value) if type(value) in (list, tuple) else [value]
        if {type(one) for one in entries} == {int} and key not in of_heads and _is_used_as_size(kind, key):
            sizes[key] = entries
    return sizes


def ends_of_size(module: nn.Module, size: int) -> list[tuple[Tensor, int]]:
    """The weights and dimensions that a stored ``size`` may describe: the inputs and outputs of the module's parts."""
    ends = []
    for part in _parts(module):
        layers = [(one, weight) for one in part.modules() if (weight := weight_of(one)) is not None]
        for (layer, weight), is_input in zip((*layers[:1], *layers[-1:]), (True, False), strict=False):
            dim = int(is_input != is_transposed(layer))
            if weight.shape[dim] == size and (dim == 0 or vars(layer).get("groups", 1) == 1):
                ends.append((weight, dim))
    return ends


def new_stored_sizes(module: nn.Module, new: Mapping[Tensor, Tensor]) -> dict[str, Any]:
    """A stored size follows the layers that it may describe, if all of them agree."""

    def followed(size: int) -> int:
        sizes = {new.get(weight, weight).shape[dim] for weight, dim in ends_of_size(module, size)}
        return sizes.pop() if len(sizes) == 1 else size

    attributes = {}
    for key, entries in stored_sizes(module).items():
        if (sizes := list(map(followed, entries))) != entries:
            kind = type(vars(module)[key])
            attributes[key] = sizes[0] if kind is int else kind(sizes)
    return attributes


def weight_of(layer: nn.Module) -> Tensor | None:
    """The layer's own weight, if that has several dimensions."""
    weight = dict(layer.named_parameters(recurse=False)).get("weight")
    return weight if weight is not None and weight.dim() > 1 and weight.numel() else None


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _parts(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


@lru_cache(maxsize=4096)
def _is_used_as_size(cls: type, key: str) -> bool:
    for owner in cls.__mro__:
        for name, method in vars(owner).items():
            if name == "__init__" or not inspect.isfunction(method) or owner.__module__.startswith("torch."):
                continue
            if _mentions(inspect.unwrap(method).__code__, key):
                try:
                    tree = ast.parse(textwrap.dedent(inspect.getsource(method)))
                except (OSError, SyntaxError):  # the source is not in a file
                    continue
                if f"self.{key}" in _sizes_in(tree):
                    return True
    return False


def _mentions(code: CodeType, key: str) -> bool:
    return key in code.co_names or any(isinstance(one, CodeType) and _mentions(one, key) for one in code.co_consts)


def _sizes_in(tree: ast.AST) -> set[str]:
    """The variables and attributes that the sizes in a function are made of, also by way of assignments."""
    sizes: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Slice):
            sizes |= _names(node)
        elif isinstance(node, ast.Call) and _TAKES_SIZES.fullmatch(getattr(node.func, "attr", "")):
            takes_a_tensor = _FUNCTION_OF_A_TENSOR.match(ast.unparse(node.func)) is not None
            sizes = sizes.union(*map(_names, [*node.args[takes_a_tensor:], *node.keywords]))
    for node in reversed([node for node in ast.walk(tree) if isinstance(node, ast.Assign)]):
        has_call = any(isinstance(one, ast.Call) for one in ast.walk(node.value))
        if not has_call and any(_names(target) & sizes for target in node.targets):
            sizes |= _names(node.value)
    return sizes


def _names(tree: ast.AST) -> set[str]:
    return {ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Name | ast.Attribute)}
