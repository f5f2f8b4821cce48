"""Whole blocks of a residual stack: which of them can go, and the model without them.

A stack is a run of alike items of a ``ModuleList`` or a ``Sequential``. It loses blocks as if it had been built
shorter: its last modules go, and the tensors of the kept blocks move up. So each module's index stays right.
"""

import contextlib
import inspect
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial
from itertools import chain, pairwise, takewhile
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ...pure.torch_private import tree_flatten, tree_leaves, tree_unflatten
from ..host.modes import uncompiled
from .inputs import Inputs
from .names import join, unwrapped
from .transformers.config import update_depths
from .transformers.portable import describable_blocks
from .transformers.settings import DEPTH, built, has_config, per_layer_settings
from .units.outputs import difference
from .units.resizing import copy_with, resize
from .units.trial import StandIn

_Stack: TypeAlias = list[str]
"""The paths of some blocks that follow each other, up to the last of their stack."""

_TOLERANCE = 1e-5  # a block that has moved does the same arithmetic
_FAINT = 1e-10  # for a weight that is to have no effect. Weight normalization would divide by zero.


def removable_blocks(model: nn.Module, example: Inputs) -> list[str]:
    """The paths of the residual blocks that can go, in order of use. Any of them can go together.

    Removing one must compute the same as bypassing it. That is tried on a copy with random weights. The first block of
    a stack always stays. So do those whose removal a Transformers config cannot describe, since ``from_pretrained``
    would fill their places with random weights.
    """
    model = unwrapped(model)
    with torch.inference_mode(), uncompiled(), warnings.catch_warnings(action="ignore"):
        stand_in = StandIn(model)
        stand_in.use_example(example)
        residual = _residual_blocks(stand_in)
        stacks = _stacks(model, _described(model, residual))
        removable: list[str] = []
        while stacks:
            outermost = [stack for stack in stacks if not _is_within(stack[0], list(chain(*stacks)))]
            removable += _passing(stand_in, outermost)
            stacks = [stack for stack in stacks if stack not in outermost and not _is_within(stack[0], removable)]
    return [path for path in residual if path in removable]


@contextlib.contextmanager
def bypassing(model: nn.Module, paths: Sequence[str]) -> Iterator[None]:
    """Within this, each of the blocks at ``paths`` returns its input in place of its first output. It still runs."""
    inputs: dict[nn.Module, Tensor] = {}

    def keep_input(block: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        call = Inputs(args, kwargs)
        inputs[block] = _first_input(block, call)
        call = _replaced(call, inputs[block], inputs[block].clone())  # the block may write to it
        return call.args, call.kwargs

    def return_input(block: nn.Module, args: Any, output: Any) -> Any:
        leaves, structure = tree_flatten(output)
        first = next(index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor))
        leaves[first] = inputs.pop(block)
        return tree_unflatten(leaves, structure)

    with contextlib.ExitStack() as hooks:
        for path in dict.fromkeys(paths):
            block = model.get_submodule(path)
            hooks.enter_context(block.register_forward_pre_hook(keep_input, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(return_input, prepend=True))
        yield


def without_blocks(model: nn.Module, paths: Sequence[str]) -> nn.Module:
    """A copy of ``model`` without the blocks at ``paths``. It shares the memory of the model's tensors."""
    copy = copy_with(model, {})
    remove_blocks(copy, paths)
    return copy


def remove_blocks(model: nn.Module, paths: Sequence[str]) -> None:
    """Remove the blocks at ``paths`` in place. What follows a stack in a ``Sequential`` keeps its name."""
    moved: dict[Tensor, Tensor] = {}
    last: list[str] = []
    remaining = sorted(paths, key=lambda path: _items(model, _parent(path)).index(path))
    while remaining:
        stack = _rest_of_stack(model, remaining[0])
        remaining = [path for path in remaining if path not in stack]
        kept = [path for path in stack if path not in paths]
        for place, path in zip(stack, kept, strict=False):
            tensors = _saved_tensors(model.get_submodule(path))
            moved |= {old: tensors[key] for key, old in _saved_tensors(model.get_submodule(place)).items()}
        last += stack[len(kept) :]
    resize(model, {old: new.detach() for old, new in moved.items() if old is not new})
    _delete(model, last)


def absent_blocks(model: nn.Module, names: Collection[str]) -> list[str]:
    """The last blocks of each stack, as far as a ``state_dict`` with these ``names`` has nothing of them."""
    tensors = _saved_tensors(model)
    present = {tensors[name] for name in names if name in tensors}

    def is_absent(path: str) -> bool:
        own = _saved_tensors(model.get_submodule(path))
        return not present.issuperset(own.values()) and not any(join(path, key) in names for key in own)

    absent: list[str] = []
    for parent in _lists(model):
        for kept, path in pairwise(_items(model, parent)):
            if is_absent(path) and not is_absent(kept):
                following = _rest_of_stack(model, kept)[1:]
                absent += following if all(map(is_absent, following)) else []
    return absent


def unremovable(model: nn.Module, paths: Sequence[str], example: Inputs | None) -> list[str]:
    """Those of the last blocks at ``paths`` that neither a Transformers config nor a trial on ``example`` lets go."""
    configured = [path for inside in _by_owner(model, paths).values() for path in inside.values()]
    removable = _described(model, configured)
    if len(configured) < len(paths) and example is not None:
        removable += removable_blocks(model, example)
    return [path for path in paths if path not in removable]


def later_tensors(model: nn.Module, paths: Sequence[str]) -> dict[Tensor, list[Tensor]]:
    """For each tensor of the stacks that lose the blocks at ``paths``, those that may move up to its place."""
    later: dict[Tensor, list[Tensor]] = {}
    for parent in set(map(_parent, paths)):
        for place in _items(model, parent):
            stack = _rest_of_stack(model, place)
            if stack[-1] in paths:
                columns = zip(*(_saved_tensors(model.get_submodule(path)).values() for path in stack), strict=True)
                later |= {first: others for first, *others in columns}
    return later


def _delete(model: nn.Module, paths: Sequence[str]) -> None:
    """Delete items of lists, and have the depths follow that their holders and a config keep."""
    depths = {parent: len(_items(model, parent)) - count for parent, count in Counter(map(_parent, paths)).items()}
    for owner, inside in _by_owner(model, list(depths)).items():
        update_depths(owner, {inner: depths[path] for inner, path in inside.items()})
    for parent, depth in depths.items():
        holder, before = vars(model.get_submodule(_parent(parent))), len(_items(model, parent))
        holder |= {
            key: depth for key, old in holder.items() if DEPTH.fullmatch(key) and type(old) is int and old == before
        }
    for path in paths:
        delattr(model.get_submodule(_parent(path)), path.rpartition(".")[2])


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _is_within(path: str, others: Sequence[str]) -> bool:
    return any(path.startswith(f"{other}.") for other in others)


def _lists(model: nn.Module) -> list[str]:
    return [path for path, module in model.named_modules() if isinstance(module, nn.ModuleList | nn.Sequential)]


def _items(model: nn.Module, parent: str) -> list[str]:
    return [join(parent, key) for key, _ in model.get_submodule(parent).named_children()]


def _saved_tensors(block: nn.Module) -> dict[str, Tensor]:
    return {key: value for key, value in block.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def _rest_of_stack(model: nn.Module, path: str) -> _Stack:
    """``path`` and the items after it, as long as they have the same class and tensors of the same names."""

    def kind(item: str) -> tuple[type, list[str]]:
        block = model.get_submodule(item)
        return type(block), list(_saved_tensors(block))

    items = _items(model, _parent(path))
    wanted = kind(path)
    return list(takewhile(lambda item: kind(item) == wanted, items[items.index(path) :]))


def _by_owner(model: nn.Module, paths: Sequence[str]) -> dict[nn.Module, dict[str, str]]:
    """For each outermost Transformers model in ``model``, those of ``paths`` that lie in it, by their path there."""
    owners = {path: module for path, module in model.named_modules() if has_config(module)}
    found: dict[nn.Module, dict[str, str]] = {}
    for path in paths:
        for start, owner in owners.items():
            if not start or _is_within(path, [start]):
                found.setdefault(owner, {})[path.removeprefix(start).lstrip(".")] = path
                break
    return found


def _described(model: nn.Module, paths: Sequence[str]) -> list[str]:
    """``paths``, less those that lie in a Transformers model whose config cannot describe their removal."""
    undescribed = set()
    for owner, inside in _by_owner(model, paths).items():
        described = describable_blocks(owner, list(inside)) if built(owner, {}) is not None else []
        undescribed |= {path for inner, path in inside.items() if inner not in described}
    return [path for path in paths if path not in undescribed]


def _first_input(block: nn.Module, call: Inputs) -> Tensor:
    """The first tensor among the arguments, in the order in which ``forward`` declares them."""
    names = inspect.signature(block.forward).parameters
    declared = [call.kwargs[name] for name in names if name in call.kwargs]
    return next(value for value in (*call.args, *declared, *call.kwargs.values()) if isinstance(value, Tensor))


def _replaced(call: Inputs, old: Tensor, new: Tensor) -> Inputs:
    args = tuple(new if value is old else value for value in call.args)
    return Inputs(args, {name: new if value is old else value for name, value in call.kwargs.items()})


def _residual_blocks(stand_in: StandIn) -> list[str]:
    """The residual items that are called once and follow one of their class, in order of use."""
    model = stand_in.model
    blocks = {
        path: model.get_submodule(path)
        for parent in _lists(model)
        for previous, path in pairwise(_items(model, parent))
        if type(model.get_submodule(path)) is type(model.get_submodule(previous))
    }
    params = (param for block in blocks.values() for param in block.parameters())
    weights = {param for param in params if param.dim() > 1 and param.layout == torch.strided}
    faint = cache(partial(torch.full, fill_value=_FAINT))  # one for all weights of a shape
    hollow = copy_with(model, {one: faint(one.shape, dtype=one.dtype, device=one.device) for one in weights})
    calls: Counter[str] = Counter()
    residual = []

    def note(path: str, block: nn.Module, args: Any, kwargs: Any) -> None:
        calls[path] += 1
        if calls[path] == 1 and _passes_input_on(hollow.get_submodule(path), Inputs(args, kwargs)):
            residual.append(path)

    with contextlib.ExitStack() as hooks:
        for path, block in blocks.items():
            if not weights.isdisjoint(block.parameters()):
                hooks.enter_context(block.register_forward_pre_hook(partial(note, path), with_kwargs=True))
        stand_in.run(model, stand_in.examples[-1])
    return [path for path in residual if calls[path] == 1]


def _passes_input_on(block: nn.Module, call: Inputs) -> bool:
    """Whether the output of a block whose weights have no effect has the shape of its input, and depends on that."""
    generator = torch.Generator().manual_seed(0)
    try:
        given = _first_input(block, call)
        inputs = torch.randn(2, *given.shape, generator=generator, device="cpu").to(given)
        outputs = [_replaced(call, given, one).evaluate(block) for one in inputs]
        first, second = (next(leaf for leaf in tree_leaves(one) if isinstance(leaf, Tensor)) for one in outputs)
    except Exception:
        return False
    return first.shape == given.shape and bool((first - second).std() > 1e-3)


def _stacks(model: nn.Module, candidates: Sequence[str]) -> list[_Stack]:
    """For each stack, those of its last blocks that are all ``candidates`` and have the same settings."""
    stacks = []
    for last in candidates:
        items = _items(model, _parent(last))
        following = _rest_of_stack(model, last)[1:]
        if following or (last != items[-1] and isinstance(model.get_submodule(_parent(last)), nn.ModuleList)):
            continue
        stack = [last]
        for path in reversed(items[: items.index(last)]):
            if path not in candidates or not _can_take_over(model, path, stack[0]):
                break
            stack.insert(0, path)
        stacks.append(stack)
    return stacks


def _can_take_over(model: nn.Module, place: str, path: str) -> bool:
    """Whether the block at ``place``, with the tensors of the next at ``path``, would have the settings of that.

    A trial does not show them all: on a short input, attention within a window is the same as attention to all.
    """
    block, target = model.get_submodule(path), model.get_submodule(place)
    tensors, replaced = _saved_tensors(block), _saved_tensors(target)
    if type(block) is not type(target) or list(tensors) != list(replaced):
        return False
    items = _items(model, _parent(path))
    index = items.index(path)
    for owner in _by_owner(model, [path]):
        if any(values[index] != values[index - 1] for values in per_layer_settings(owner.config, len(items)).values()):
            return False
    wanted = _settings(block)
    found = _settings(copy_with(target, {old: tensors[key].detach() for key, old in replaced.items()}))
    if wanted.keys() != found.keys():
        return False
    different = [(found[key], wanted[key]) for key in wanted if found[key] != wanted[key]]
    return all(type(one) is type(other) is int and one + 1 == other for one, other in different)  # a block's index


def _settings(block: nn.Module) -> dict[str, Any]:
    """The plain attributes of a block's modules. Floats are left out, since rates of dropout often grow with depth."""
    return {
        join(path, key): value
        for path, module in block.named_modules()
        for key, value in vars(module).items()
        if key != "training" and _is_plain(value)
    }


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, int | str | None)


def _passing(stand_in: StandIn, stacks: Sequence[_Stack]) -> list[str]:
    """The last blocks of each stack, as many as pass their trial."""
    if _pass_trial(stand_in, stacks):
        return list(chain(*stacks))
    passed: list[_Stack] = []
    for stack in stacks:
        endings = [stack[start:] for start in range(len(stack))]
        longest = bisect_left(endings, True, key=lambda ending: _pass_trial(stand_in, [*passed, ending]))
        passed += endings[longest : longest + 1]
    return list(chain(*passed))


def _pass_trial(stand_in: StandIn, stacks: Sequence[_Stack]) -> bool:
    """Remove the first block of each, which moves every later one, and then all, which shows code that needs one."""
    example = stand_in.examples[-1]
    for paths in ([stack[0] for stack in stacks], list(chain(*stacks))):
        try:
            with bypassing(stand_in.model, paths):
                expected = stand_in.run(stand_in.model, example)
            shorter = without_blocks(stand_in.model, paths)
            if difference(expected, stand_in.run(shorter, example), _TOLERANCE):
                return False
            for one in stand_in.for_training:
                stand_in.run(shorter, one, as_in_training=True)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:
            return False
    return True
