"""Take batches through any model one block at a time.

A model's ``forward`` cannot be paused, so it is called again for each block. The blocks that a batch has passed return
their saved outputs at once, and an exception ends the call after the block whose turn it is. Only the code between
blocks runs again, so masks, positions and caches are made by the model itself.
"""

import contextlib
import copy
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from ...pure.torch_private import tree_leaves, tree_map, without_function_modes
from ..host import random_state
from ..host.torch_private import intercepting_calls
from ..layers.lazy_weight import READS_NO_VALUES
from .model_state import ModelState
from .padding import Padding
from .products import Product, ProductFinder
from .saved_call import SavedCall, arguments_by_key, contents_of

Block: TypeAlias = Hashable
"""A module, or for a product that is made outside all blocks, the tuple of its weights' infos."""
Observer: TypeAlias = Callable[[Block, Product], None]


@dataclass
class Batch:
    """A batch on its way through the model.

    Attributes:
        padding: that which is still in the batch, since the model does not run without it.
        passed: the calls of blocks that lie behind it, in order, with their results if those are reused.
        next: the block that it waits before; ``None`` at the start and at the end.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    padding: Padding | None = None
    passed: list[tuple[Block, SavedCall | None]] = field(default_factory=list)
    next: Block | None = None

    def from_start(self) -> "Batch":
        return Batch(self.args, self.kwargs, self.padding)


def copy_of(inputs: Any, device: torch.device | None = None) -> Any:
    """A copy of a model's inputs that shares no memory with them, on ``device`` if one is given."""

    def copy_leaf(value: Any) -> Any:
        if isinstance(value, PackedSequence):  # whose batch sizes stay on the CPU
            data, sorting, unsorting = copy_of((value.data, value.sorted_indices, value.unsorted_indices), device)
            return PackedSequence(data, value.batch_sizes.clone(), sorting, unsorting)
        if isinstance(value, Tensor):
            return value.detach().to(device or value.device, copy=True)
        return value if callable(value) else copy.deepcopy(value)

    return tree_map(copy_leaf, inputs, is_leaf=lambda value: isinstance(value, PackedSequence))


class _Stop(BaseException):
    """Ends a call of the model. It is no ``Exception``, so that the model does not catch it."""


class Replay(TorchFunctionMode):
    """Runs parts of ``model``, within :meth:`attached`.

    Attributes:
        reuses_outputs: if false, the blocks that a batch has passed run again, which is right for any model, but slow.
    """

    _state: ModelState

    def __init__(self, model: nn.Module, finder: ProductFinder, device: torch.device) -> None:
        super().__init__()
        self.reuses_outputs = True
        self._model, self._finder, self._device = model, finder, device
        self._on_call: Callable[..., Any] | None = None
        self._observer: Observer | None = None
        self._running: Block | None = None
        self._copies: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._read_copies: list[Tensor] = []

    @contextlib.contextmanager
    def attached(self, blocks: Mapping[nn.Module, Any]) -> Iterator[None]:
        """Have the calls of ``blocks`` come here. Each call of the model starts from the state that it has now."""
        with intercepting_calls(blocks, self._call):
            self._state = ModelState(self._model)
            try:
                yield
            finally:
                del self._state

    def observe_all(self, batch: Batch, observer: Observer) -> None:
        """Run the whole model, and show ``observer`` every product."""
        self._run(batch, lambda block, call, args, kwargs: self._run_block(block, call, args, kwargs, observer))

    def observe_next(self, batch: Batch, observer: Observer) -> None:
        """Run the block that ``batch`` waits before, and show ``observer`` its products. The batch stays there."""

        def on_new_call(block: Block, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            self._run_block(block, call, args, kwargs, observer)
            raise _Stop

        self._resume(batch, on_new_call)

    def advance(self, batch: Batch, waits_before: Callable[[Block], bool]) -> None:
        """Take ``batch`` through the block that it waits before, and on to the next that it ``waits_before``."""
        first_free, batch.next = len(batch.passed) + (batch.next is not None), None

        def on_new_call(block: Block, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if len(batch.passed) >= first_free and waits_before(block):
                batch.next = block
                with without_function_modes():
                    for earlier in filter(None, (saved for _, saved in batch.passed)):
                        earlier.drop_unused()
                raise _Stop
            arguments = arguments_by_key(args, kwargs)
            before = contents_of(arguments)
            output = self._run_block(block, call, args, kwargs)
            with without_function_modes():
                saved = SavedCall(output, arguments, before) if self.reuses_outputs else None
            batch.passed.append((block, saved))
            self._watch(saved)
            return output

        self._resume(batch, on_new_call)
        if batch.next is None:
            batch.passed.clear()

    def _resume(self, batch: Batch, on_new_call: Callable[..., Any]) -> None:
        passed = iter(list(batch.passed))

        def on_call(block: Block, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            earlier, saved = next(passed, (None, None))
            if earlier is None:
                return on_new_call(block, call, args, kwargs)
            if saved is None:
                return self._run_block(block, call, args, kwargs)
            if earlier != block:
                raise RuntimeError(
                    "The model called its modules in a different order when it ran the same batch again, so it cannot "
                    "be calibrated. Make its forward pass deterministic in evaluation mode, or use method='magnitude'."
                )
            with without_function_modes():
                output = saved.repeat(args, kwargs)
            self._watch(saved)
            return output

        self._run(batch, on_call)

    def _watch(self, saved: SavedCall | None) -> None:
        for tensor in () if saved is None else saved.copies():
            self._copies[id(tensor)] = tensor

    def _run(self, batch: Batch, on_call: Callable[..., Any]) -> None:
        args, kwargs = copy_of((batch.args, batch.kwargs), self._device)  # a model may write to its inputs

        def call_model() -> None:
            with contextlib.suppress(_Stop), random_state.preserved(self._device), self:
                self._model(*args, **kwargs)

        self._on_call, self._running = on_call, None
        try:
            self._state.undone_after(call_model)
        finally:
            self._on_call, self._read_copies = None, []

    def _call(self, block: Block, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._running is not None or self._on_call is None:
            return call(*args, **kwargs)
        return self._on_call(block, call, args, kwargs)

    def _run_block(
        self, block: Block, call: Callable[..., Any], args: Any, kwargs: Any, observer: Observer | None = None
    ) -> Any:
        self._running, self._observer = block, observer
        try:
            return call(*args, **kwargs)
        finally:
            self._running = self._observer = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        products = self._finder.products(func, args, kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            for product in products:
                if self._observer is not None:
                    self._observer(self._running, product)
            return func(*args, **kwargs)

        if products:
            return self._call(tuple(product.info for product in products), call, *args, **kwargs)
        if getattr(func, "__name__", None) == "_pack_padded_sequence":  # whose lengths have moved with the batch
            args = (args[0], args[1].cpu(), *args[2:])
        if self._running is None and func not in READS_NO_VALUES:  # this code will run again, and need the same values
            self._read_copies += [leaf for leaf in tree_leaves((args, kwargs)) if id(leaf) in self._copies]
        result = func(*args, **kwargs)
        self._finder.follow(func, args, result)
        return result
