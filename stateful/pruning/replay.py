"""Take batches through any model one block at a time.

A model's ``forward`` cannot be paused, so it is called again for each block. The blocks that a batch has passed return
their saved outputs at once, and an exception ends the call after the block whose turn it is. Only the code between
blocks runs again, so masks, positions and caches are made by the model itself.
"""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from ...pure.torch_private import tree_leaves, without_function_modes
from ..host import random_state
from ..host.modes import evaluating, uncompiled
from ..host.torch_private import intercepting_calls
from ..model.info import ParameterInfo
from ..model.inputs import Inputs
from ..model.padding import Padding
from ..model.products import Product, ProductFinder
from .model_state import ModelState
from .saved_call import SavedCall

Block: TypeAlias = Hashable
"""A module, or for a product that is made outside all blocks, the tuple of its weights' infos."""
Observer: TypeAlias = Callable[[Block, Product], None]

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_MOST_WEIGHTS = 16  # a decoder layer with cross-attention has ten


@dataclass
class Pass:
    """One batch on its way through the model."""

    inputs: Inputs
    padding: Padding | None = None  # that is still in the batch, since the model does not run without it
    passed: list[tuple[Block, SavedCall | None]] = field(default_factory=list)  # with their results, if reused
    next: Block | None = None  # the block that it waits before; None at the start and at the end

    def from_start(self) -> "Pass":
        return Pass(self.inputs, self.padding)


class _BlockCall(NamedTuple):
    """A call of a block that the model has asked for, and that has not been made yet."""

    block: Block
    function: Callable[..., Any]
    args: Any
    kwargs: Any


class _Stop(BaseException):
    """Ends a call of the model. It is no ``Exception``, so that the model does not catch it."""


class Replay(ProductFinder):
    """Runs parts of ``model``, within :meth:`attached`, and shows their products with the weights ``infos``."""

    _state: ModelState

    def __init__(self, model: nn.Module, infos: list[ParameterInfo]) -> None:
        super().__init__(infos)
        self.blocks = _find_blocks(model, {info.param for info in infos})
        self.reuses_outputs = True  # or else a batch's passed blocks run again: right for any model, but slow
        self._model = model
        self._device = next(model.parameters()).device
        self._on_block: Callable[[_BlockCall], Any] | None = None
        self._observer: Observer | None = None
        self._running: Block | None = None
        self._read_parameters: set[Tensor] | None = None
        self._outputs: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # of saved calls, by id
        self._read_outputs: list[Tensor] = []

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Take over the calls of the blocks. Each call of the model starts from the state that it has now."""
        with evaluating(self._model), uncompiled(), intercepting_calls(self.blocks, self._intercept):
            self._state = ModelState(self._model)
            try:
                yield
            finally:
                del self._state

    def observe_all(self, batch: Pass, observer: Observer) -> set[Tensor]:
        """Run the whole model, and show ``observer`` every product. Return the parameters that torch computed with."""
        self._read_parameters = set()
        try:
            self._run_model(batch, lambda call: self._run_block(call, observer))
            return self._read_parameters
        finally:
            self._read_parameters = None

    def observe_next(self, batch: Pass, observer: Observer) -> None:
        """Run the block that ``batch`` waits before, and show ``observer`` its products. The batch stays there."""

        def on_new_block(call: _BlockCall) -> Any:
            self._run_block(call, observer)
            raise _Stop

        self._resume(batch, on_new_block)

    def advance(self, batch: Pass, waits_before: Callable[[Block], bool]) -> None:
        """Take ``batch`` through the block that it waits before, and on to the next that it ``waits_before``."""
        must_pass = len(batch.passed) + (batch.next is not None)
        batch.next = None

        def on_new_block(call: _BlockCall) -> Any:
            if len(batch.passed) >= must_pass and waits_before(call.block):
                batch.next = call.block
                with without_function_modes():
                    for _, earlier in batch.passed:
                        if earlier is not None:
                            earlier.drop_unused()
                raise _Stop
            if not self.reuses_outputs:
                batch.passed.append((call.block, None))
                return self._run_block(call)
            saved = SavedCall(call.args, call.kwargs)
            output = self._run_block(call)
            with without_function_modes():
                saved.record(output, call.args, call.kwargs)
            batch.passed.append((call.block, saved))
            self._note_outputs(saved)
            return output

        self._resume(batch, on_new_block)
        if batch.next is None:
            batch.passed.clear()

    def _resume(self, batch: Pass, on_new_block: Callable[[_BlockCall], Any]) -> None:
        """Run the model. The blocks that ``batch`` has passed are repeated, and the others go to ``on_new_block``."""
        passed = iter(list(batch.passed))

        def on_block(call: _BlockCall) -> Any:
            earlier, saved = next(passed, (None, None))
            if earlier is None:
                return on_new_block(call)
            if saved is None:
                return self._run_block(call)
            if earlier != call.block:
                raise RuntimeError(
                    "The model called its modules in a different order when it ran the same batch again, so it cannot "
                    "be calibrated. Make its forward pass deterministic in evaluation mode, or use method='magnitude'."
                )
            with without_function_modes():
                output = saved.repeat(call.args, call.kwargs)
            self._note_outputs(saved)
            return output

        self._run_model(batch, on_block)

    def _note_outputs(self, saved: SavedCall) -> None:
        for tensor in saved.copies():
            self._outputs[id(tensor)] = tensor

    def _run_model(self, batch: Pass, on_block: Callable[[_BlockCall], Any]) -> None:
        inputs = batch.inputs.copy().to(self._device)

        def call_model() -> None:
            with contextlib.suppress(_Stop), random_state.preserved(self._device), self:
                inputs.call(self._model)

        self._on_block = on_block
        try:
            self._state.undone_after(call_model)
        finally:
            self._on_block = None
            self._read_outputs = []

    def _intercept(self, block: Block, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._running is not None or self._on_block is None:  # a block within another is an ordinary module
            return function(*args, **kwargs)
        return self._on_block(_BlockCall(block, function, args, kwargs))

    def _run_block(self, call: _BlockCall, observer: Observer | None = None) -> Any:
        self._running, self._observer = call.block, observer
        try:
            return call.function(*call.args, **call.kwargs)
        finally:
            self._running = self._observer = None

    def on_call(self, func: Callable[..., Any], args: Any, kwargs: Any, products: list[Product]) -> Any:
        if self._read_parameters is not None:
            self._read_parameters.update(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, nn.Parameter))

        def multiply(*args: Any, **kwargs: Any) -> Any:
            if self._observer is not None:
                for product in products:
                    self._observer(self._running, product)
            return func(*args, **kwargs)

        if products:  # outside all blocks, a product is a block of its own
            return self._intercept(tuple(product.info for product in products), multiply, *args, **kwargs)
        if getattr(func, "__name__", None) == "_pack_padded_sequence":  # its lengths went to the device with the batch
            args = (args[0], args[1].cpu(), *args[2:])
        if self._running is None:  # code between blocks will run again, so the outputs that it reads must stay saved
            self._read_outputs += [leaf for leaf in tree_leaves((args, kwargs)) if id(leaf) in self._outputs]
        return func(*args, **kwargs)


def _find_blocks(model: nn.Module, weights: set[Tensor]) -> dict[nn.Module, set[Tensor]]:
    """Return the blocks, each with those of ``weights`` that it holds. Some hold none, such as an embedding.

    A block is an item of a list of modules, or a module beside such lists. One that holds too many weights is divided.
    """

    def held(module: nn.Module) -> set[Tensor]:
        return weights.intersection(module.parameters())

    def blocks_in(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            has_list = any(isinstance(one, _LISTS) and held(one) for one in child.modules())
            is_item = isinstance(parent, _LISTS) and not isinstance(child, _LISTS)
            is_too_large = len(held(child)) > _MOST_WEIGHTS
            if (has_list and not is_item) or is_too_large:
                yield from blocks_in(child)
            else:
                yield child

    return {block: held(block) for block in blocks_in(model)}
