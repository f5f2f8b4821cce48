"""A second device, for machines that have none. Its tensors wrap CPU tensors.

Like an accelerator it refuses to mix devices, and it can refuse float64. It counts what an accelerator would be asked
to do: ``launches`` of kernels, ``reads`` that make the host wait for a value, and ``uploads`` from the host.
Importing this registers the device for the whole process.
"""

import math
from collections import Counter
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

backend_registration._setup_privateuseone_for_python_backend("simulated")
torch.autograd.set_multithreading_enabled(False)
torch.__future__.set_swap_module_params_on_conversion(True)  # so that Module.to keeps each parameter's identity
DEVICE = torch.device("simulated", 0)
COUNTS = Counter()
SETTINGS = SimpleNamespace(has_float64=True)
torch.simulated.current_stream = lambda: SimpleNamespace(synchronize=partial(COUNTS.update, ["reads"]))
torch.simulated.set_device = lambda _: None

aten = torch.ops.aten
_READING = {"_local_scalar_dense", "nonzero", "equal", "bincount", "masked_select", "is_nonzero"}
_TENSORS_IN_A_LAUNCH = 32  # CUDA's kernels for lists take from 30 to 110
# DTensor waits for a collective only if this operator wraps the device's tensor, not the host's tensor inside it.
_WRAPS_A_COLLECTIVE = "_c10d_functional::_wrap_tensor_autograd"


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64 and not SETTINGS.has_float64:
            raise TypeError("This device has no float64.")
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=DEVICE, **layout)
        tensor.host = host
        return tensor

    def __tensor_flatten__(self):
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(tensors, *_):
        return Simulated(tensors["host"])

    def __repr__(self):
        return f"Simulated({self.host})"

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, values):
        torch.Tensor.data.__set__(self, values)
        self.host = values.host

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if any(kind is not cls for kind in types):
            return NotImplemented
        if operator.namespace == "regrow" or operator.name() == _WRAPS_A_COLLECTIVE:  # run its kernel on the device
            return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs or {})
        return _run(operator, *args, **kwargs or {})


def _to_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.host if isinstance(value, Simulated) else value


def _count(operator, args, tensors, leaves_the_device):
    name = operator.overloadpacket.__name__
    on_host = [tensor for tensor in tensors if not isinstance(tensor, Simulated)]
    if leaves_the_device or (name == "copy_" and args[0].is_cpu):
        COUNTS["reads"] += 1
    elif name == "copy_" and on_host:
        COUNTS["uploads"] += 1
    elif any(tensor.dim() for tensor in on_host) and not name.startswith("index"):
        raise RuntimeError(f"{name} expected all tensors to be on the same device.")
    elif name in _READING or (name == "index" and any(tensor.dtype == torch.bool for tensor in tensors[1:])):
        COUNTS["reads"] += 1
    elif name.startswith(("_foreach", "_fused")):
        lists = [arg for arg in args if isinstance(arg, list) and arg and torch.is_tensor(arg[0])]
        alike = name == "_foreach_copy_" or len({tensor.dtype for tensors in lists for tensor in tensors}) == 1
        COUNTS["launches"] += math.ceil(len(args[0]) / (_TENSORS_IN_A_LAUNCH if alike else 1))
    elif not (operator.is_view or name.startswith(("empty", "new_empty")) or name in ("set_", "_unsafe_view")):
        COUNTS["launches"] += 1


def _run(operator, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf)]
    leaves_the_device = kwargs.get("device") == torch.device("cpu")
    _count(operator, args, tensors, leaves_the_device)
    result = operator(*tree_map(_to_host, args), **tree_map(_to_host, kwargs))
    if leaves_the_device:
        return result
    given = {id(_to_host(tensor)): tensor for tensor in tensors}

    def wrap(value):
        return value if not torch.is_tensor(value) else given[id(value)] if id(value) in given else Simulated(value)

    result = tree_map(wrap, result)
    changes_layout = torch.Tag.inplace_view in operator.tags
    return return_and_correct_aliasing(operator, args, kwargs, result) if changes_layout else result


_LIBRARY = torch.library.Library("aten", "IMPL")
for _factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.default, aten.arange.start):
    _LIBRARY.impl(_factory, partial(_run, _factory), "PrivateUse1")
_LIBRARY.impl("_copy_from", lambda source, to, _=False: _run(aten.copy_.default, to, source), "PrivateUse1")
