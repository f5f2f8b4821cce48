"""Keep the units that a layer may use on other inputs, if no example has run that layer."""

from collections.abc import Mapping

from torch import Tensor, nn

from ..names import clean_modules
from ..roles import is_transposed, role_in
from .labels import Labels
from .resizing import is_learned, own_tensors


def pin_partners_of_unreached(trace: Labels, model: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Pin what the modules around such a layer handle, and what has the size of its input, which a hook may pass on."""
    unreached = {
        one: name
        for name, one in tensors.items()
        if is_learned(name, one) and one.numel() > 1 and name not in trace.used
    }
    modules = dict(clean_modules(model))
    inputs: dict[int, str] = {}
    outputs: set[int] = set()
    around: dict[nn.Module, str] = {}
    for path, module in modules.items():
        for key, tensor in own_tensors(module):
            if tensor not in unreached:
                continue
            why = f"the example does not reach {unreached[tensor]!r}, which may depend on them"
            trace.fixed.setdefault(unreached[tensor], "the example does not reach them")
            parts = path.split(".")
            for length in range(len(parts) + 1):
                around.setdefault(modules[".".join(parts[:length])], why)
            if role_in(module, key, tensor.shape).axes is not None:
                inputs.setdefault(tensor.shape[not is_transposed(module)], why)
                outputs.add(tensor.shape[is_transposed(module)])
    for module, why in around.items():
        if type(module).forward is not nn.Sequential.forward:  # which only hands each output to the next module
            for labels in trace.handled[module]:
                trace.ties.pin(labels, why)
    for axis in trace.axes.values():
        if (size := len(axis.labels)) in inputs and size not in outputs:  # or another such layer may be what feeds it
            trace.ties.pin(axis.labels, inputs[size])
