"""Keep the units that a layer may use on other inputs, if no example has run that layer."""

from collections.abc import Mapping

from torch import Tensor, nn

from ..names import clean_modules
from ..roles import is_transposed, role_in
from .labels import Labels
from .resizing import is_learned, own_tensors


def pin_partners_of_unreached(trace: Labels, model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Pin the units that the modules around such a layer have seen, and those that have the size of its input."""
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
