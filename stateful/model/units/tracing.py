"""Follow the outputs of each layer through a call of a model, operator by operator.

An operator without a rule pins the units that reach it, so whatever is not understood stays.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from functools import cache, partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from ....pure.checks import a_type
from ....pure.torch_private import TorchDispatchMode, tree_leaves
from ..names import clean_modules, join
from ..roles import is_transposed, role_in
from .labels import Labels
from .outputs import widened
from .resizing import is_learned, is_read, own_tensors
from .rules import Call, rule_for
from .scopes import module_paths
from .stored_sizes import ends_of_size, stored_sizes
from .trial import StandIn

_FIXED_MODULES = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)
_FILLS = re.compile(r"(new_)?(zeros|ones|full)")
_READS_NO_VALUES = re.compile(
    r"new_(empty|zeros|ones|full)|sym_\w+|size|stride|numel|dim|is_\w+|_has_compatible_\w+|result_type"
)


class _Tracer(TorchDispatchMode):
    """Fills in ``trace``. Use it under ``inference_mode``, where operators such as ``linear`` arrive whole."""

    def __init__(self, trace: Labels, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._trace = trace
        self._names = {tensor: name for name, tensor in tensors.items()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace = self._trace
        kwargs = kwargs or {}
        if rule_for(func) is None:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        shape = args[0].shape if args and isinstance(args[0], Tensor) else None  # an operator in place may change it
        call = Call(func, args, kwargs, shape, func(*args, **kwargs))
        trace.operator = func.overloadpacket.__name__.rstrip("_")
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
        is_reached = any(one in trace.of or one in trace.weights for one in tensors)
        results = [one for one in tree_leaves(call.result) if isinstance(one, Tensor)]
        if results and not any(one.numel() for one in results):  # as for an expert that gets no token
            is_reached = False
        if is_reached and not _READS_NO_VALUES.fullmatch(trace.operator) and not self._follows(call):
            trace.pin(tensors, f"{trace.here} cannot be followed")
        if _FILLS.fullmatch(trace.operator):
            trace.note_filled(call.result)
        trace.used.update(self._names[one] for one in tensors if one in self._names)
        trace.note_seen(tensors)
        return call.result

    def _follows(self, call: Call) -> bool:
        rule = rule_for(call.func)
        try:
            with torch.device("cpu"):
                return rule is not None and rule(self._trace, call) is not False
        except (IndexError, RuntimeError):  # labels cannot do all that tensors do, such as being nested or sparse
            return False


def traced(stand_in: StandIn) -> Labels:
    """The labels that the examples of ``stand_in`` give its tensors."""
    model = stand_in.model
    # Only what is in the state_dict may be resized, since load_shrunk takes the new shapes from there.
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    resizable = {
        name: one
        for name, one in stand_in.tensors.items()
        if id(one) in saved and one.is_floating_point() and one.layout == torch.strided
    }
    trace = Labels(model, resizable)
    for path, module in clean_modules(model):
        if isinstance(module, _FIXED_MODULES):
            trace.pin(module.parameters(), f"{path or 'the model'!r} is {a_type(module)}, whose sizes are fixed")
    for as_in_training, examples in ((False, stand_in.examples), (True, stand_in.for_training)):
        for example in examples:
            with _following(model, trace), _Tracer(trace, stand_in.tensors):
                outputs = stand_in.run(model, example, as_in_training)
            trace.pin(outputs.values(), "they are outputs of the model")
    _pin_partners_of_unreached(trace, model, stand_in.tensors)
    _tie_stored_sizes(trace, stand_in)
    trace.finish()
    return trace


@contextlib.contextmanager
def _following(model: nn.Module, trace: Labels) -> Iterator[None]:
    """Tell ``trace`` which module runs. Hooks also keep torch's Transformer layers from their fused operator."""
    places = [(trace.place, model)]

    def enter(path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs = tree_leaves((args, kwargs))
        trace.note_seen(inputs)
        places.append((repr(path), module))
        trace.place, trace.module = places[-1]
        trace.note_seen(inputs)

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        places.pop()
        trace.place, trace.module = places[-1]
        trace.note_seen(tree_leaves(output))

    with contextlib.ExitStack() as stack:
        for module, path in module_paths(model).items():
            stack.enter_context(module.register_forward_pre_hook(partial(enter, path), prepend=True, with_kwargs=True))
            stack.enter_context(module.register_forward_hook(leave))
        yield


def _tie_stored_sizes(trace: Labels, stand_in: StandIn) -> None:
    """A size that no example reads escapes the trial. So all that it may describe loses the same units, or none."""
    names = {tensor: name for name, tensor in stand_in.tensors.items()}
    reads = cache(partial(is_read, stand_in.model, [example.map(widened) for example in stand_in.examples]))
    for path, module in clean_modules(stand_in.model):
        kind: type = type(module)
        for key, size in ((key, size) for key, sizes in stored_sizes(module).items() for size in sizes if size > 1):
            ends = [trace.axes.get((names[weight], dim)) for weight, dim in ends_of_size(module, size)]
            described = [axis.labels for axis in ends if axis is not None]
            described += [labels.flatten() for labels in trace.seen[module] if labels.numel() == size]
            if described and not reads(kind, key):
                tied = reduce(trace.ties.tie, described)
                if not ends or any(axis is None for axis in ends):  # the layers' shapes will not show the new size
                    trace.ties.pin(tied, f"{join(path, key)!r} may be their number, and the example does not read it")


def _pin_partners_of_unreached(trace: Labels, model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """A layer that no example has run may read what the modules around it have seen, or what has its input's size."""
    unused = {one: name for name, one in tensors.items() if name not in trace.used}
    modules = dict(clean_modules(model))
    input_sizes: dict[int, str] = {}
    output_sizes: set[int] = set()
    around: dict[nn.Module, str] = {}
    for path, module in modules.items():
        for key, tensor in own_tensors(module):
            if tensor not in unused or tensor.numel() <= 1 or not is_learned(unused[tensor], tensor):
                continue
            why = f"the example does not reach {unused[tensor]!r}, which may depend on them"
            trace.fixed.setdefault(unused[tensor], "the example does not reach them")
            parts = path.split(".")
            for length in range(len(parts) + 1):
                around.setdefault(modules[".".join(parts[:length])], why)
            if role_in(module, key, tensor.shape).axes is not None:
                output_dim = 1 if is_transposed(module) else 0
                input_sizes.setdefault(tensor.shape[1 - output_dim], why)
                output_sizes.add(tensor.shape[output_dim])
    for module, why in around.items():
        if type(module).forward is not nn.Sequential.forward:  # that one only hands each output to the next module
            for labels in trace.seen[module]:
                trace.ties.pin(labels, why)
    # A hook may pass on any tensor of the right size, unless another unreached layer is the likely source.
    for axis in trace.axes.values():
        size = len(axis.labels)
        if size in input_sizes and size not in output_sizes:
            trace.ties.pin(axis.labels, input_sizes[size])
