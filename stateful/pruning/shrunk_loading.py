"""``load_shrunk``: saved weights of a smaller model, into a model of the original size."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.checks import a_type, check_is_module, listed
from ..files.stored import StoredTensor
from ..files.weight_file import open_weights
from ..host.modes import uncompiled
from ..model.names import join, unwrapped
from ..model.roles import is_transposed
from ..model.stacks import absent_blocks, later_tensors, remove_blocks, unremovable, without_blocks
from ..model.transformers.config import update_config
from ..model.transformers.saved_form import in_the_models_form
from ..model.transformers.settings import has_config
from ..model.units.fit import check_layers_fit, working_example
from ..model.units.resizing import own_tensors, resize
from .shrinking import laid_out_like

_SAME_MODEL = "Pass a model built like the one that was saved."


def load_shrunk(
    model: nn.Module, state_dict: Mapping[str, Any] | str | os.PathLike[str], example: Any = None
) -> nn.Module:
    """Load the weights of a shrunk or compressed model into a model of the original size, and return that.

    Your code builds the original sizes, so ``load_state_dict`` refuses what :func:`~regrow.stateful.shrink` and
    :func:`~regrow.stateful.compress` have made. This function first resizes the model's layers in place to the saved
    shapes, and removes the blocks that the saved model lacks. Resized parameters are new objects, so create the
    optimizer afterwards. A model of Transformers gets its own copy of its ``config``, with the new sizes. Names or
    shapes that do not fit raise a ``ValueError``, and leave the model unchanged. See :func:`~regrow.stateful.shrink`
    for an example.

    Args:
        model: A model built like the one that was shrunk. Its own weights do not matter.
        state_dict: The ``state_dict`` of the smaller model, a torch or safetensors file that holds it, or the folder
            that its ``save_pretrained`` wrote. A tied weight needs only one of its names.
        example: An input as for :func:`~regrow.stateful.shrink`, which is run to check that the resized layers fit
            each other, and that the missing blocks can be removed. By default one is made up from the model's first
            layer.
    """
    check_is_module(model)
    with torch.no_grad(), uncompiled():
        _load(unwrapped(model), read_state(model, state_dict), example)
    return model


def read_state(model: nn.Module, source: object) -> Mapping[str, Any]:
    """What ``source`` holds, under the names of the model inside its wrappers."""
    path = None
    if isinstance(source, str | os.PathLike):
        file = open_weights(source)
        path = file.path
        source = {name: one.read() if isinstance(one, StoredTensor) else one for name, one in file.entries.items()}
    if not isinstance(source, Mapping):
        raise TypeError(f"state_dict is {a_type(source)}, but must be a dict of tensors by name, or a path.")
    inner = unwrapped(model)
    wrappers = next(join(start, "") for start, module in model.named_modules() if module is inner)
    state = {str(name).removeprefix(wrappers): value for name, value in source.items()}
    return in_the_models_form(inner, state, path) if has_config(inner) else state


def _load(model: nn.Module, state: Mapping[str, Any], example: Any) -> None:
    blocks = absent_blocks(model, state)
    state, saved = _completed(model, state, tuple(f"{block}." for block in blocks))
    _check_shapes(model, state, saved, later_tensors(model, blocks))
    _check_biases(model, saved)
    example = working_example(model, example)
    if needed := unremovable(model, blocks, example):
        raise ValueError(
            f"The state_dict lacks {listed(needed)}. {_SAME_MODEL} If compress removed whole blocks, also pass "
            "example, an input of the model that shows that they can be removed."
        )
    new = {}
    for tensor, values in saved.items():
        if values.shape != tensor.shape or tensor.layout != torch.strided:  # a sparse one may have other entries
            new[tensor] = laid_out_like(tensor, values.detach().to(tensor, copy=True))
    if example is not None:
        check_layers_fit(without_blocks(model, blocks), new, example)
    remove_blocks(model, blocks)
    resize(model, new, example)
    model.load_state_dict(state)
    update_config(model, example)


def _completed(
    model: nn.Module, state: Mapping[str, Any], removed: tuple[str, ...]
) -> tuple[dict[str, Any], dict[Tensor, Tensor]]:
    """``state`` with all the names of its tied weights, and what it has for each of the model's tensors.

    The names that start with one of ``removed`` are left out.
    """
    own = {name: value for name, value in model.state_dict(keep_vars=True).items() if not name.startswith(removed)}
    if unknown := [name for name in state if name not in own]:
        raise ValueError(f"The state_dict has {listed(unknown)}, which the model has no place for. {_SAME_MODEL}")
    tensors = {name: value for name, value in own.items() if isinstance(value, Tensor)}
    if others := [name for name in tensors if name in state and not isinstance(state[name], Tensor)]:
        raise ValueError(f"The state_dict's {others[0]!r} is not a tensor.")
    saved = {tensor: state[name] for name, tensor in tensors.items() if name in state}
    complete = {name: saved[tensor] for name, tensor in tensors.items() if tensor in saved} | dict(state)
    if missing := [name for name in own if name not in complete]:
        raise ValueError(f"The state_dict lacks {listed(missing)}. {_SAME_MODEL}")
    return complete, saved


def _check_shapes(
    model: nn.Module, state: Mapping[str, Any], saved: Mapping[Tensor, Tensor], later: Mapping[Tensor, Sequence[Tensor]]
) -> None:
    """Each saved tensor must be a part of the model's, or of one that has moved up to its place from ``later``."""
    kernels = {one for layer in model.modules() if hasattr(layer, "kernel_size") for one in layer.parameters(False)}
    for name, own in model.state_dict(keep_vars=True).items():
        if name not in state or not isinstance(own, Tensor):
            continue
        shape = tuple(state[name].shape)
        if shape != saved[own].shape:
            raise ValueError(
                f"The state_dict's {name!r} has the shape {shape}, but the model ties it to a weight that was saved "
                f"with {tuple(saved[own].shape)}. {_SAME_MODEL}"
            )
        if not any(_is_part_of(shape, whole.shape, own in kernels) for whole in (own, *later.get(own, ()))):
            raise ValueError(
                f"The state_dict's {name!r} has the shape {shape}, which shrinking cannot make of the model's "
                f"{tuple(own.shape)}. {_SAME_MODEL}"
            )


def _is_part_of(shape: tuple[int, ...], whole: tuple[int, ...], has_kernel: bool) -> bool:
    if len(shape) != len(whole) or (has_kernel and shape[2:] != whole[2:]):
        return False
    return all(min(old, 1) <= new <= old for new, old in zip(shape, whole, strict=True))


def _check_biases(model: nn.Module, saved: Mapping[Tensor, Tensor]) -> None:
    """Refuse a layer whose bias and weight come from different models."""
    for path, module in model.named_modules():
        own = dict(own_tensors(module))
        weight, bias = own.get("weight"), own.get("bias")
        if weight is None or bias is None or bias.shape != weight.shape[:1] or is_transposed(module):
            continue
        if weight in saved and bias in saved and saved[bias].shape != saved[weight].shape[:1]:
            raise ValueError(
                f"The state_dict's {join(path, 'bias')!r} has {len(saved[bias])} entries, but its layer has "
                f"{len(saved[weight])} outputs. The bias and the weight must come from the same shrunk model."
            )
