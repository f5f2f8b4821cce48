"""Follow the outputs of each layer through a call of a model, operator by operator.

An operator without a rule pins the units that reach it, so whatever is not understood stays.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ....pure.torch_private import TorchDispatchMode, tree_leaves
from .labels import Labels
from .rules import Call, rule_for

_READS_NO_VALUES = re.compile(
    r"new_(empty|zeros|ones|full)|sym_\w+|size|stride|numel|dim|is_\w+|_has_compatible_\w+|result_type"
)


class Tracer(TorchDispatchMode):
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
        if is_reached and not _READS_NO_VALUES.fullmatch(trace.operator) and not self._follows(call):
            trace.pin(tensors, f"{trace.here} cannot be followed")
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
