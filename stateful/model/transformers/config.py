"""Write the sizes of a shrunk Transformers model into its config, so that it loads without regrow."""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ..inputs import Inputs
from ..units.outputs import difference, output_tensors
from ..units.resizing import copy_to_run, resize, shapes_of, tensors_of
from ..units.variation import OtherTokens, varied_example
from .settings import (
    Changes,
    Setting,
    adopt,
    built,
    depth_changes,
    has_config,
    head_changes,
    same_constants,
    width_changes,
)

_Shapes: TypeAlias = Mapping[str, torch.Size]


def update_config(model: nn.Module, example: Inputs | None) -> list[str]:
    """Give ``model`` a config with the widths of its tensors. If none fits, name the tensors at fault.

    With an ``example``, a model that is built from the new config must also compute the same.
    """
    if not has_config(model):
        return []
    shapes = shapes_of(model)
    before = built(model, {})
    if before is None:
        return list(shapes)
    twin = _nearest(model, before)
    if misfits := _misfits(shapes_of(twin), shapes):
        return list(dict.fromkeys(misfits))
    if twin is before:
        return []
    own = tensors_of(model)
    resize(twin, {tensor: own[name].detach() for name, tensor in tensors_of(twin).items()})
    if example is not None and not _compute_the_same(model, twin, example):
        return list(dict.fromkeys(_misfits(shapes_of(before), shapes)))
    adopt(model, before, twin)
    return []


def update_depths(model: nn.Module, depths: Mapping[str, int]) -> None:
    """Give ``model`` a config in which the stacks at these paths have so many blocks."""
    before = after = built(model, {})
    changes: Changes = {}
    for path, depth in depths.items():
        if after is None or (found := with_depth(model, changes, after, path, depth)) is None:
            raise ValueError(f"The config of {type(model).__name__} cannot describe {depth} blocks in {path!r}.")
        changes, after = found
    assert before is not None and after is not None
    adopt(model, before, after)
    config: Any = model.config
    if hasattr(config, "num_decoder_layers"):  # without this, generate gives T5's cache the depth of the encoder
        config.decoder_layers = config.num_decoder_layers


def with_depth(
    model: nn.Module, changes: Changes, before: nn.Module, path: str, depth: int
) -> tuple[Changes, nn.Module] | None:
    """Add to ``changes``, which build ``before``, one that only cuts the stack at ``path``. Also what they build."""
    stack = dict(before.named_modules()).get(path, nn.ModuleList())
    keys = [key for key, _ in stack.named_children()]
    cut = tuple(f"{path}.{key}." for key in keys[depth:])
    wanted = {name: shape for name, shape in shapes_of(before).items() if not name.startswith(cut)}
    for candidate in depth_changes(model.config, len(keys), depth):
        after = built(model, changes | candidate)
        if after is not None and shapes_of(after) == wanted and same_constants(before, after):
            return changes | candidate, after
    return None


def _nearest(model: nn.Module, before: nn.Module) -> nn.Module:
    """Try settings one by one, and keep a change if the class then builds more of the model's shapes."""
    shapes, old_shapes = shapes_of(model), shapes_of(before)
    pairs = {pair for name in shapes for pair in zip(old_shapes.get(name, ()), shapes[name], strict=False)}
    sizes = sorted((old, new) for old, new in pairs if old != new)
    # Heads come first, since a narrower head would explain most of the same shapes.
    candidates = [one for find in (head_changes, width_changes) for one in sorted(find(model.config, sizes), key=len)]
    changes: Changes = {}
    settled: set[Setting] = set()  # a change that helps by itself has the right value, if there is one
    nearest, misfits = before, len(_misfits(old_shapes, shapes))
    for candidate in candidates * 2:  # one setting may only help once another is right
        if not misfits or settled & candidate.keys():
            continue
        twin = built(model, changes | candidate)
        if twin is None or not same_constants(before, twin):
            continue
        if (remaining := len(_misfits(shapes_of(twin), shapes))) < misfits:
            changes |= candidate
            nearest, misfits = twin, remaining
            if len(candidate) == 1:
                settled.update(candidate)
    return nearest


def _compute_the_same(model: nn.Module, twin: nn.Module, example: Inputs) -> bool:
    def run(one: nn.Module, inputs: Inputs) -> dict[str, Tensor]:
        with OtherTokens():
            return output_tensors(inputs.evaluate(copy_to_run(one, {})))

    varied = varied_example(example, partial(run, model))
    epsilon = max(torch.finfo(one.dtype).eps for one in model.parameters() if one.is_floating_point())
    try:
        return difference(run(model, varied), run(twin, varied), epsilon**0.5) is None
    except Exception:
        return False


def _misfits(found: _Shapes, wanted: _Shapes) -> list[str]:
    """The name of a tensor, once for each dimension that is wrong."""
    missing = [name for name in {**wanted, **found} if name not in wanted or name not in found]
    shared = [name for name in wanted if name in found]
    return [name for name in shared for a, b in zip(found[name], wanted[name], strict=False) if a != b] + missing
