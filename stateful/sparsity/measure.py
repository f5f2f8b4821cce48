"""Fill in a report from a live model and its optimizers."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ..modes import evaluating
from ..optimizers import RuleOptimizer
from ..tensors import local
from .catalog import Entry
from .engine import Engine
from .report import Report, Row
from .slots import LayerSlot


def count_uses(model: nn.Module, example: Any) -> Counter[Tensor]:
    """Run ``example`` through ``model``, and count at how many positions each module applies its weights."""
    uses: Counter[Tensor] = Counter()

    def note(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        while isinstance(output, tuple | list):
            output = output[0]
        if not isinstance(output, Tensor) or not output.dim() or isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return
        if isinstance(module, nn.modules.conv._ConvNd):
            positions = (
                args[0].numel() // module.in_channels if module.transposed else output.numel() // module.out_channels
            )
        else:
            positions = output.shape[:-1].numel()
        # Attention applies its output projection without calling it.
        uses.update(dict.fromkeys(module.parameters(recurse=isinstance(module, nn.MultiheadAttention)), positions))

    handles = [module.register_forward_hook(note) for module in model.modules()]
    try:
        with evaluating(model):
            model(*example if isinstance(example, tuple) else (example,))
    finally:
        for handle in handles:
            handle.remove()
    return uses


def _optimizer_bytes(engine: Engine) -> int:
    held: list[Any] = [slot.mask for slot in engine.mask_slots()]
    held += [indices for slot in engine.slots() if isinstance(slot, LayerSlot) for indices in slot.layer._layout]
    for moments in engine.managed:
        held += [value for state in moments.optimizer.state.values() for value in state.values()]
        if isinstance(moments.optimizer, RuleOptimizer):
            held += [kept.positions for kept in moments.optimizer._kept.values()]
    return sum(local(value).nbytes for value in held if isinstance(value, Tensor))


def measure(engine: Engine, entries: Iterable[Entry], uses: Counter[Tensor] | None) -> Report:
    """Report on the sparse slots, and on the other ``entries`` as dense."""

    def row(entry: Entry, kept: int, target: float | None) -> Row:
        times = (1 if uses is None else uses[entry.param]) * entry.multiplies
        return Row.of(entry.name, entry.shape, entry.param.element_size(), kept, target, times)

    sparse = {slot.param: row(slot.entry, slot.kept(), slot.target) for slot in engine.slots()}
    dense = [row(entry, entry.param.numel(), None) for entry in entries if entry.param not in sparse]
    return Report(list(sparse.values()), dense, _optimizer_bytes(engine))
