"""Where a model's weights are while ``prune`` works on it: how they reach the device, change, and are put back.

A parameter or buffer that is not on the device is replaced in its module by a *stand-in* that is. That of a buffer or
a vector is a copy. That of a larger weight is *away*: it holds NaN and takes no memory, except while it is loaded.
"""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...pure.lookup import Lookup
from ...pure.torch_private import tree_leaves, version_of, without_function_modes
from ..inplace.tensors import is_sharded, local
from ..inplace.writes import Write, commit
from ..model import offloading
from ..model.catalog import describe
from ..model.info import is_quantized
from ..model.offloading import Offloaded
from .tensor_file import Stored, TensorFile


class TensorsOnDisk(Lookup):
    """Tensors by name, each read from a temporary file when it is asked for. A copy or a pickle holds them all."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())


@dataclass
class _Home:
    """What a stand-in stands for: a tensor of the model, under one or more names."""

    name: str
    tensor: Tensor
    places: list[tuple[nn.Module, str]] = field(default_factory=list)
    offloaded: list[Offloaded] = field(default_factory=list)  # if the tensor is on the meta device

    def read(self) -> Tensor:
        return self.offloaded[0].read() if self.tensor.is_meta else self.tensor.detach()


class WeightStore:
    """The weights of ``model``, between :meth:`open` and :meth:`close` or :meth:`undo`. Making it changes nothing."""

    def __init__(self, model: nn.Module, device: Any = None) -> None:
        self._model = model
        chosen = offloading.execution_device(model) if device is None else _checked_device(device)
        self.device = chosen or next(model.parameters(), torch.empty(0)).device  # where the model computes
        self.away: set[Tensor] = set()
        self.is_offloaded = False  # whether the model has tensors that are in no module
        self._moves_tensors = chosen is not None  # if not, even a model on several devices stays as it is
        self._homes: dict[Tensor, _Home] = {}  # by stand-in
        self._users: Counter[Tensor] = Counter()  # of each loaded weight
        self._versions: dict[Tensor, int] = {}  # of each loaded weight, to notice a write that would be lost
        self._file = TensorFile()
        self._changed: set[Tensor] = set()  # the model's own tensors
        self._closing: list[Write] = []
        self._undoing: list[Write] = []

    def open(self) -> None:
        """Put the stand-ins into the model, and keep Accelerate from moving its tensors."""
        if not self._moves_tensors:
            return
        for home in _homes_in(self._model):
            self.is_offloaded |= bool(home.offloaded)
            if home.tensor.device != self.device and (home.offloaded or not home.tensor.is_meta):
                stand_in = self._stand_in_for(home)
                self._homes[stand_in] = home
                for module, name in home.places:
                    self._closing.append(partial(setattr, module, name, getattr(module, name)))
                    setattr(module, name, stand_in)
        for pause, resume in offloading.pausing_writes(self._model):
            self._closing.append(resume)
            pause()

    def close(self) -> None:
        """Give the model its own tensors back, with their changes."""
        commit([*self._closing, self._recompute_normalized_weights, torch.clear_autocast_cache])

    def undo(self) -> None:
        """Leave the model as it was before :meth:`open`, even if Ctrl-C is pressed meanwhile."""
        commit([*reversed(self._undoing), self.close, self._file.close])

    @contextlib.contextmanager
    def loaded(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Those of ``tensors`` that are away have their values, on the device. Such contexts may overlap."""
        weights = [tensor for tensor in tensors if tensor in self.away] if self.away else []
        with contextlib.ExitStack() as stack:
            for weight in weights:
                self._load(weight)
                stack.callback(self._release, weight)
            yield
            for weight in weights:
                if version_of(weight) != self._versions[weight]:
                    raise ValueError(
                        f"The model writes to {self._homes[weight].name!r} as it runs, so it cannot be pruned while "
                        "its weights are offloaded or on another device."
                    )

    def loading_on_use(self) -> TorchFunctionMode:
        """A context in which the model runs, without gradients: each call of torch loads the weights that it takes."""
        return _LoadingOnUse(self)

    def owner_of(self, view: Tensor) -> Tensor | None:
        """The loaded weight whose memory ``view`` shares, if it is one that will go away again."""
        with without_function_modes():
            if not self._users or view.layout != torch.strided or view.is_nested:
                return None
            return next((one for one in self._users if one.untyped_storage() is view.untyped_storage()), None)

    def original(self, tensor: Tensor) -> Tensor:
        """The model's own tensor, for which ``tensor`` may stand in."""
        return self._homes[tensor].tensor if tensor in self._homes else tensor

    @contextlib.contextmanager
    def changing(self, tensors: list[Tensor]) -> Iterator[None]:
        """Within this context ``tensors`` are loaded, and may be written to. :meth:`undo` takes that back."""
        self._changed.update(map(self.original, tensors))
        with self.loaded(tensors):
            for tensor in tensors:
                if tensor in self._homes:
                    tensor.data = tensor.detach().clone()  # it may share memory with its home, or with a mapped file
                else:
                    self._back_up(tensor)
            yield
            for tensor in filter(self._homes.__contains__, tensors):
                self._versions[tensor] = version_of(tensor)
                self._send_home(self._homes[tensor], tensor.detach())

    def write(self, tensor: Tensor, values: Tensor) -> None:
        """Give a parameter or a buffer new values."""
        with self.changing([tensor]):
            _overwrite(tensor, values)

    def _stand_in_for(self, home: _Home) -> Tensor:
        own = home.tensor
        if is_sharded(own) or (type(own) not in (Tensor, nn.Parameter) and is_quantized(own)):
            raise ValueError(
                f"{home.name!r} is {'sharded' if is_sharded(own) else 'quantized'}, so prune cannot move it to "
                f"{self.device}. Prune the model before that step."
            )
        if not isinstance(own, nn.Parameter):
            return self._values_of(home).clone()
        if not own.is_floating_point() or sum(size > 1 for size in own.shape) < 2:
            copy = nn.Parameter(self._values_of(home).clone(), own.requires_grad)
            copy.grad = None if own.grad is None or own.is_meta else own.grad.to(self.device)  # a score may read it
            return copy
        stand_in = nn.Parameter(self._placeholder_for(own), own.requires_grad)
        self.away.add(stand_in)
        return stand_in

    def _values_of(self, home: _Home) -> Tensor:
        return home.read().to(self.device, home.tensor.dtype)

    def _placeholder_for(self, weight: Tensor) -> Tensor:
        return torch.full((), torch.nan, dtype=weight.dtype).to(self.device).expand(weight.shape)

    def _load(self, weight: Tensor) -> None:
        if weight not in self._users:
            with without_function_modes():
                weight.data = self._values_of(self._homes[weight])
                self._versions[weight] = version_of(weight)
        self._users[weight] += 1

    def _release(self, weight: Tensor) -> None:
        self._users[weight] -= 1
        if not self._users[weight]:
            del self._users[weight]
            with without_function_modes():
                weight.data = self._placeholder_for(weight)
            torch.clear_autocast_cache()  # it may hold a cast of the weight

    def _back_up(self, tensor: Tensor) -> None:
        stored = self._file.put(local(tensor))
        self._undoing.append(lambda: _overwrite(local(tensor), self._file.get(stored)))

    def _send_home(self, home: _Home, values: Tensor) -> None:
        """Weights in memory are overwritten. Files never are: Accelerate gets the new values from a temporary one."""
        in_memory = [] if home.tensor.is_meta else [home.tensor]
        stored: Stored | None = None
        for place in home.offloaded:
            if place.is_in_memory():
                in_memory.append(place.read())
                continue
            stored = stored or self._file.put(values.cpu())
            replace, restore = place.replacement(TensorsOnDisk({place.key: stored}, self._file.get))
            self._undoing.append(restore)
            replace()
        for tensor in in_memory:
            self._back_up(tensor)
            _overwrite(tensor, values)

    def _recompute_normalized_weights(self) -> None:
        if self._changed:
            for info in describe(self._model):
                if info.param in self._changed:
                    info.make_safe_to_prune()


class _LoadingOnUse(TorchFunctionMode):
    def __init__(self, store: WeightStore) -> None:
        super().__init__()
        self._store = store

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._store.loaded(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, nn.Parameter)):
            result = func(*args, **kwargs or {})
            if isinstance(result, nn.Parameter) and result in self._store.away:  # as from a cast that had nothing to do
                return result.detach()
            return result


def _homes_in(model: nn.Module) -> list[_Home]:
    """The model's parameters and buffers. Tied ones have one home, whether they are offloaded or not."""
    offloaded = offloading.offloaded_tensors(model)
    homes: dict[Hashable, _Home] = {}
    for path, module in model.named_modules():
        for name, tensor in offloading.named_tensors(module):
            place = offloaded.get((module, name))
            keys = [id(tensor)] if place is None else [id(tensor), place.source()]
            home = next((homes[key] for key in keys if key in homes), _Home(f"{path}.{name}".lstrip("."), tensor))
            homes.update(dict.fromkeys(keys, home))
            home.places.append((module, name))
            if place is not None:
                home.offloaded.append(place)
    return list({id(home): home for home in homes.values()}.values())


def _overwrite(tensor: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.detach().copy_(values)


def _checked_device(device: Any) -> torch.device:
    """The device with its index, if this machine has it."""
    try:
        found = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise ValueError(f"device is {device!r}, which cannot be used: {str(error).splitlines()[0]}") from None
    if found.type == "meta":
        raise ValueError("device is 'meta', but must be one that holds values, such as 'cpu' or 'cuda'.")
    return found
