"""Take batches through any model one block at a time.

A model's ``forward`` cannot be paused, so it is called again for each block. The blocks that a batch has passed return
their saved outputs at once, and an exception ends the call after the block whose turn it is. Only the code between
blocks runs again, so masks, positions and caches are made by the model itself.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from ...pure.torch_private import tree_leaves, without_function_modes
from ..host import random_state
from ..host.modes import evaluating, uncompiled
from ..host.torch_private import intercepting_calls
from ..model.info import ParameterInfo
from ..model.products import Product, ProductFinder, first_result
from .batches import Batch
from .model_state import ModelState
from .residuals import ResidualWatcher
from .saved_call import SavedCall
from .uses import Block, Use
from .weight_store import WeightStore

Observer: TypeAlias = Callable[[Use], None]
"""Is shown each use of a weight. It may raise :class:`Stop`."""
Tap: TypeAlias = Callable[[list[Use], Tensor], Tensor]
"""Takes the uses that one call has made, with its first result, and returns the result that the model goes on with."""
Changes: TypeAlias = Callable[[], contextlib.AbstractContextManager[Any]]
"""Makes a context in which the model computes otherwise, such as without some of its blocks."""

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_MOST_WEIGHTS = 16  # a decoder layer with cross-attention has ten


@dataclass
class Pass:
    """One batch on its way through the model."""

    batch: Batch
    changes: Changes = contextlib.nullcontext
    passed: list[tuple[Block, SavedCall | None]] = field(default_factory=list)  # with their results, if reused
    next: Block | None = None  # the block that it waits before; None at the start and at the end


class _BlockCall(NamedTuple):
    """A call of a block that the model has asked for, and that has not been made yet."""

    block: Block
    function: Callable[..., Any]
    args: Any
    kwargs: Any


class Stop(BaseException):
    """Ends a call of the model. It is no ``Exception``, so that the model does not catch it."""


class Replay(ProductFinder):
    """Runs parts of ``model``, within :meth:`attached`, and shows their products with the weights ``infos``."""

    _state: ModelState
    _batch: Batch

    def __init__(self, model: nn.Module, infos: list[ParameterInfo], store: WeightStore) -> None:
        super().__init__(infos)
        self.reuses_outputs = True  # or else a batch's passed blocks run again: right for any model, but slow
        self._blocks = _find_blocks(model, {info.param for info in infos})
        self._model = model
        self._store = store
        self._on_block: Callable[[_BlockCall], Any] | None = None
        self._tap: Tap | None = None
        self._running: Block | None = None
        self._counts: Counter[Hashable] = (
            Counter()
        )  # of the blocks' calls and their products, in this call of the model
        self._residuals = ResidualWatcher()
        self._read_parameters: set[Tensor] | None = None
        self._outputs: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # of saved calls, by id
        self._read_outputs: list[Tensor] = []

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Take over the calls of the blocks. Each call of the model starts from the state that it has now."""
        with evaluating(self._model), uncompiled(), intercepting_calls(self._blocks, self._intercept):
            self._state = ModelState(self._model)
            try:
                yield
            finally:
                del self._state

    @contextlib.contextmanager
    def loaded(self, block: Any) -> Iterator[None]:
        """A context in which the weights of ``block`` are on the device. This mode does not see them load."""
        if not self._store.away:
            yield
            return
        stack = contextlib.ExitStack()
        with without_function_modes():
            weights = [info.param for info in block] if isinstance(block, tuple) else block.parameters()
            stack.enter_context(self._store.loaded(weights))
        try:
            yield
        finally:
            with without_function_modes():
                stack.close()

    def observe_all(self, batch: Batch, observer: Observer) -> set[Tensor]:
        """Run the whole model, and show ``observer`` every use. Return the parameters that torch computed with."""
        self._read_parameters = set()
        try:
            self.run_tapped(batch, partial(self._show, observer))
            return self._read_parameters
        finally:
            self._read_parameters = None

    def run_tapped(self, batch: Batch, tap: Tap) -> Any:
        """Run the whole model, pass the result of each product through ``tap``, and return the model's output."""
        return self._run_model(batch, lambda call: self._run_block(call, tap))

    def observe_next(self, one: Pass, observer: Observer) -> None:
        """Run the block that ``one`` waits before, and show ``observer`` its uses. The batch stays there."""
        has_run = False

        def on_new_block(call: _BlockCall) -> Any:
            nonlocal has_run
            if not has_run:
                has_run = True
                output = self._run_block(call, partial(self._show, observer))
                if self._residuals.is_waiting:  # the code after the block may add to its output
                    return output
            raise Stop

        self._resume(one, on_new_block)

    def advance(self, one: Pass, waits_before: Callable[[Block], bool], observer: Observer | None = None) -> None:
        """Take a batch through the block that it waits before, and on to the next that it ``waits_before``."""
        must_pass = len(one.passed) + (one.next is not None)
        one.next = None
        tap = None if observer is None else partial(self._show, observer)

        def on_new_block(call: _BlockCall) -> Any:
            if len(one.passed) >= must_pass and waits_before(call.block):
                one.next = call.block
                with without_function_modes():
                    for _, earlier in one.passed:
                        if earlier is not None:
                            earlier.drop_unused()
                raise Stop
            if not self.reuses_outputs:
                one.passed.append((call.block, None))
                return self._run_block(call, tap)
            saved = SavedCall(call.args, call.kwargs)
            output = self._run_block(call, tap)
            with without_function_modes():
                saved.record(output, call.args, call.kwargs)
            one.passed.append((call.block, saved))
            self._note_outputs(saved)
            return output

        self._resume(one, on_new_block)
        if one.next is None:
            one.passed.clear()

    def _resume(self, one: Pass, on_new_block: Callable[[_BlockCall], Any]) -> None:
        """Run the model. The blocks that the batch has passed are repeated, and the others go to ``on_new_block``."""
        passed = iter(list(one.passed))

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

        with one.changes():
            self._run_model(one.batch, on_block)

    def _note_outputs(self, saved: SavedCall) -> None:
        for tensor in saved.copies():
            self._outputs[id(tensor)] = tensor

    def _run_model(self, batch: Batch, on_block: Callable[[_BlockCall], Any]) -> Any:
        """Return the model's output, or ``None`` if it was stopped."""
        inputs = batch.inputs.copy().to(self._store.device)

        def call_model() -> Any:
            with contextlib.suppress(Stop), random_state.preserved(self._store.device):
                with self:
                    output = inputs.call(self._model)
                self._residuals.release()
                return output

        self._batch, self._on_block = batch, on_block
        self._counts, self._residuals = Counter(), ResidualWatcher()
        try:
            return self._state.undone_after(call_model)
        finally:
            self._on_block = None
            self._read_outputs = []

    def _intercept(self, block: Block, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._running is not None or self._on_block is None:  # a block within another is an ordinary module
            return function(*args, **kwargs)
        if self._residuals.is_waiting:
            with without_function_modes():
                self._residuals.release()
        self._counts[block] += 1
        return self._on_block(_BlockCall(block, function, args, kwargs))

    def _run_block(self, call: _BlockCall, tap: Tap | None = None) -> Any:
        self._running, self._tap = call.block, tap
        try:
            with self.loaded(call.block):
                return call.function(*call.args, **call.kwargs)
        finally:
            self._running = self._tap = None

    def on_call(self, func: Callable[..., Any], args: Any, kwargs: Any, products: list[Product]) -> Any:
        self._residuals.before_call(func, args, kwargs)
        if products:  # outside all blocks, a product is a block of its own
            multiply = partial(self._multiply, func, products)
            return self._intercept(tuple(product.info for product in products), multiply, *args, **kwargs)
        if getattr(func, "__name__", None) == "_pack_padded_sequence":  # its lengths went to the device with the batch
            args = (args[0], args[1].cpu(), *args[2:])
        if self._running is None:  # code between blocks will run again, so the outputs that it reads must stay saved
            self._read_outputs += [leaf for leaf in tree_leaves((args, kwargs)) if id(leaf) in self._outputs]
        with self._reading(args, kwargs):
            result = func(*args, **kwargs)
        self._residuals.after_call(func, args, kwargs, result)
        return result

    def _reading(self, args: Any, kwargs: Any) -> contextlib.AbstractContextManager[None]:
        """Note the parameters of a call, and load them: code may read the weights of a block that is not running."""
        if self._read_parameters is None and not self._store.away:
            return contextlib.nullcontext()
        parameters = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, nn.Parameter)]
        if self._read_parameters is not None:
            self._read_parameters.update(parameters)
        return self._store.loaded(parameters)

    def _multiply(self, func: Callable[..., Any], products: list[Product], /, *args: Any, **kwargs: Any) -> Any:
        with self._reading(args, kwargs):
            result = func(*args, **kwargs)
        if self._tap is None:
            return result
        uses = []
        for product in products:
            place = (self._running, self._counts[self._running], product.info, product.part)
            self._counts[place] += 1
            key = (self._batch, *place, self._counts[place])
            uses.append(Use(self._batch, self._running, key, product, first_result(result)))
        tapped = self._tap(uses, first_result(result))
        return (tapped, *result[1:]) if isinstance(result, tuple) else tapped

    def _show(self, observer: Observer, uses: list[Use], result: Tensor) -> Tensor:
        """The tap that shows ``observer`` the uses, once it is known whether their result goes into a residual sum."""

        def report(total: Tensor) -> None:
            with self.loaded(uses[0].block):
                for use in uses:
                    observer(use._replace(result=total))

        self._residuals.hold(result, report)
        return result


def _find_blocks(model: nn.Module, weights: set[Tensor]) -> set[nn.Module]:
    """Return the blocks. Some hold none of ``weights``, such as an embedding.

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

    return set(blocks_in(model))
