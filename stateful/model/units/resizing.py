"""Give a model's tensors smaller shapes, and have its layers' attributes follow."""

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor, nn

from ..inputs import Inputs
from ..names import clean_modules, join
from ..roles import is_transposed, role_in
from .head_counts import Resized, head_attributes, stored
from .stored_sizes import new_stored_sizes, weight_of

_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    only_its_own: dict[str, Any] = {"recurse": False, "remove_duplicate": False}
    return chain(module.named_parameters(**only_its_own), module.named_buffers(**only_its_own))


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """All parameters and buffers, each under its first name."""
    names: dict[Tensor, str] = {}
    for path, module in clean_modules(model):
        for key, tensor in own_tensors(module):
            names.setdefault(tensor, join(path, key))
    return {name: tensor for tensor, name in names.items()}


def shapes_of(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors_of(model).items()}


def is_learned(name: str, tensor: Tensor) -> bool:
    """Whether training sets ``tensor``: it is a parameter or a norm's statistic."""
    is_statistic = name.endswith(("running_mean", "running_var"))
    return tensor.is_floating_point() and (isinstance(tensor, nn.Parameter) or is_statistic)


def deep_copy(model: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    """A copy of ``model`` that has only the ``shared`` tensors in common with it."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    for module in model.modules():
        for one in vars(module).values():
            # deepcopy refuses a CSR tensor, and one that autograd follows, such as the weight under weight_norm.
            if isinstance(one, Tensor) and not (one.is_leaf and one.layout == torch.strided):
                memo[id(one)] = one.detach().clone()
    try:
        return copy.deepcopy(model, memo)
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"This needs a copy of the model, but deepcopy fails: {error}") from error


def copy_with(model: nn.Module, tensors: Mapping[Tensor, Tensor]) -> nn.Module:
    """A copy of ``model`` in which ``tensors`` stand for their keys. All others are shared with ``model``."""
    twin = deep_copy(model, tensors_of(model).values())
    resize(twin, tensors)
    return twin


def copy_to_run(model: nn.Module, tensors: Mapping[Tensor, Tensor]) -> nn.Module:
    """As :func:`copy_with`, but with buffers of its own, since a call may change them."""
    return copy_with(model, {**{one: one.clone() for one in model.buffers()}, **tensors})


def is_read(model: nn.Module, examples: Sequence[Inputs], kind: type, key: str) -> bool:
    """Whether ``examples`` read the attribute ``key`` of a module of this ``kind``, in evaluation or in training."""
    twin = copy_to_run(model, {})
    for module in twin.modules():
        if type(module) is kind:
            vars(module).pop(key, None)
    for example, as_in_training in product(examples, (False, True)):
        with contextlib.suppress(Exception), torch.no_grad():  # a detector wants targets in training
            try:
                example.evaluate(twin, as_in_training)
            except AttributeError:
                return True
    return False


def resize(model: nn.Module, tensors: Mapping[Tensor, Tensor], example: Inputs | None = None) -> None:
    """Replace each key of ``tensors`` by its value, wherever ``model`` holds it.

    With an ``example``, the stored sizes that it does not read follow too. The others have passed a trial as they are.
    """
    new = dict(tensors)
    new |= {old: nn.Parameter(new[old], old.requires_grad) for old in tensors if isinstance(old, nn.Parameter)}
    changes = [(module, _attributes(module, new)) for module in model.modules()]
    if example is not None:
        reads = cache(partial(is_read, model, [example]))
        for module, attributes in changes:
            kind: type = type(module)
            attributes |= {key: size for key, size in new_stored_sizes(module, new).items() if not reads(kind, key)}
    new_outputs: dict[int, int] = {}  # for an old number of outputs, the new one of the latest layer that had it
    for module, attributes in changes:
        # A norm without tensors does not show its size, but nearly always follows the layer that it normalizes.
        if isinstance(module, _NORMS) and not dict(own_tensors(module)):
            attributes["num_features"] = new_outputs.get(module.num_features, module.num_features)
        if isinstance(module, nn.GroupNorm) and not module.affine and module.num_channels in new_outputs:
            attributes |= _group_norm_sizes(module, module.num_channels, new_outputs[module.num_channels])
        for key in vars(module).keys() & {"out_channels", "out_features"}:
            old = vars(module)[key]
            if type(old) is int:
                new_outputs[old] = attributes.get(key, old)
        for key, value in attributes.items():
            setattr(module, key, value)


def _attributes(module: nn.Module, new: Mapping[Tensor, Tensor]) -> dict[str, Any]:
    """What changes in ``module``: its tensors, and the numbers that describe them."""
    own = dict(own_tensors(module))
    tensors = {key: new[tensor] for key, tensor in own.items() if tensor in new}
    sizes = {}
    key = next((key for key in ("weight", "running_mean") if key in tensors), None)
    if key is not None and own[key].shape != tensors[key].shape:
        sizes = _layer_sizes(module, own[key].shape, tensors[key].shape)
    sizes = {key: size for key, size in sizes.items() if type(vars(module).get(key)) is int}
    return tensors | head_attributes(module, _layers(module.children(), new)) | sizes


def _layer_sizes(module: nn.Module, old: tuple[int, ...], new: tuple[int, ...]) -> dict[str, int]:
    """A layer's sizes, under all the names that layers have for them."""
    if len(new) == 1:
        return {"num_features": new[0], "num_parameters": new[0], **_group_norm_sizes(module, old[0], new[0])}
    groups = vars(module).get("groups")
    if type(groups) is not int:
        groups = 1
    if groups > 1 and groups == getattr(module, "in_channels", None):  # depthwise
        groups = groups * new[0] // old[0]
    outputs, inputs = (new[1] * groups, new[0]) if is_transposed(module) else (new[0], new[1] * groups)
    if (axes := role_in(module, "weight", old).axes) is not None and axes.stack == 0:
        _, _, outputs, inputs, *_ = axes.sizes(new)
    return {
        **dict.fromkeys(("out_features", "out_channels", "nf"), outputs),
        **dict.fromkeys(("in_features", "in_channels", "nx"), inputs),
        "groups": groups,
        "embedding_dim": new[1],
    }


def _group_norm_sizes(module: nn.Module, old: int, new: int) -> dict[str, int]:
    """The groups keep their size."""
    groups = stored(module, ["num_groups"])
    return {"num_channels": new, **{key: max(count * new // old, 1) for key, count in groups.items()}}


def _layers(modules: Iterable[nn.Module], new: Mapping[Tensor, Tensor]) -> list[Resized]:
    """The sizes of those ``modules`` that have a weight of several dimensions."""
    layers = []
    for module in modules:
        if (weight := weight_of(module)) is not None:
            dims = (0, 1) if is_transposed(module) else (1, 0)
            layers.append(Resized(*(one.shape[dim] for one in (weight, new.get(weight, weight)) for dim in dims)))
    return layers
