"""Fill in a report from a live model."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ..modes import evaluating
from .catalog import Catalog, ParameterInfo
from .report import Report, Row

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def count_uses(model: nn.Module, example: Any) -> Counter[Tensor]:
    """Run ``example`` through ``model``, and count at how many positions each module applies its weights."""
    uses: Counter[Tensor] = Counter()

    def note(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        while isinstance(output, tuple | list):
            output = output[0]
        if not isinstance(output, Tensor) or not output.dim() or isinstance(module, nn.Embedding | nn.EmbeddingBag):
            return
        if isinstance(module, _CONVOLUTIONS):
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


def measure(catalog: Catalog, sparse: Mapping[Tensor, tuple[int, float]], example: Any, optimizer_bytes: int) -> Report:
    """Report on the catalog's parameters. ``sparse`` has the kept count and the target sparsity of the sparse ones."""
    model = catalog.model
    if example is not None and model is None:
        raise ValueError("example needs the model, but this optimizer was given only parameters, or is a copy.")
    uses = None if example is None or model is None else count_uses(model, example)

    def row(info: ParameterInfo, kept: int, target: float | None) -> Row:
        times = (1 if uses is None else uses[info.param]) * info.multiplies
        return Row.of(info.name, info.shape, info.param.element_size(), kept, target, times)

    layers = [row(catalog.infos[param], kept, target) for param, (kept, target) in sparse.items()]
    dense = [row(info, param.numel(), None) for param, info in catalog.infos.items() if param not in sparse]
    return Report(layers, dense, optimizer_bytes)
