"""Prune a model, and choose which of its layers become sparse layers."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.checks import a_type, check_flag, check_integer
from ...pure.config import ConfigLike, ParsedConfig, as_configs, parsed_of, shared_setting
from ...pure.config.spellings import refuse_method
from ...pure.kernels.cost import Use, is_faster_than_dense
from ...pure.kernels.operators import dtype_under_autocast, is_supported
from ...pure.masks.selection.kernel import count_true
from ..host.random_state import as_seed
from ..host.replicas import Replicas
from ..inplace.tensors import check_kernels, is_sharded
from ..inplace.writes import commit
from ..layers.replacing import prepare_sparse, why_not_replaceable
from ..model.adapters.checks import refuse_adapted
from ..model.catalog import Catalog
from ..model.info import ParameterInfo
from ..model.roles import sparse_class
from ..model.usage import Usage, find_usages
from ..sparsity.first_masks import first_masks, pruning_writes
from ..sparsity.selection import make_groups, select_by_configs
from ..sparsity.weights import SparseWeight


@dataclass(frozen=True)
class Conversion:
    """Which layers were converted to sparse layers, and why not the others. It prints as a list.

    See :func:`~regrow.stateful.to_sparse_layers`, which returns it.

    Attributes:
        converted: The names of the weights that are in sparse layers.
        masked: For each other selected weight, by name, the reason why it stays in its dense layer.
        convolutions: Those of ``converted`` that are in a :class:`~regrow.stateful.SparseConv2d`. The others are in a
            :class:`~regrow.stateful.SparseLinear`.
    """

    converted: tuple[str, ...]
    masked: dict[str, str]
    convolutions: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"{one}: {'SparseConv2d' if one in self.convolutions else 'SparseLinear'}" for one in self.converted]
        return "\n".join([*lines, *(f"{name}: stays masked: {reason}" for name, reason in self.masked.items())])


def _why_no_kernel(info: ParameterInfo) -> str | None:
    module: Any = info.module
    if sparse_class(module) is None or module.weight is not info.param:
        return f"it is not the weight of a plain nn.Linear, nn.Conv2d or Conv1D, but in {a_type(module)}"
    if isinstance(module, nn.Conv2d) and module.groups > 1:
        return f"the convolution has {module.groups} groups"
    if len(info.names) > 1:
        return f"it is tied to {info.names[1]}"
    if is_sharded(info.param):
        return "it is sharded"
    if not is_supported(info.param):
        return f"the kernel takes float32 or float64 on the CPU, not {info.param.dtype} on {info.param.device}"
    return why_not_replaceable(module)


def _why_masked(
    weight: SparseWeight,
    mask: Tensor | None,
    config: ParsedConfig,
    usage: Usage | None,
    force: bool,
    autocast: torch.dtype,
) -> str | None:
    if weight.info.layer is not None:
        return None
    if reason := _why_no_kernel(weight.info) or config.why_not_compressed():
        return reason
    if usage is None:
        return f"a {type(weight.info.module).__name__} converts only with an example"
    if usage.read_directly:
        return "the model reads the weight itself, outside a call of the layer"
    if usage.by_keyword:
        return "the model passes the layer's input by keyword"
    if not usage.shapes:
        return "the example never reaches it"
    uses = [Use(*(_batched(shape, len(weight.shape) - 1) for shape in call)) for call in usage.shapes]
    assert mask is not None
    kept = count_true(mask)
    in_bfloat16 = dtype_under_autocast(weight.info.param.dtype, autocast) == torch.bfloat16
    if force or is_faster_than_dense(weight.shape.numel(), kept, uses, in_bfloat16):
        return None
    return f"dense is faster for {kept:,} of {weight.shape.numel():,} weights"


def _batched(shape: torch.Size, dimensions: int) -> tuple[int, ...]:
    """``shape`` as one batch of rows or images, which have as many ``dimensions``."""
    return shape[:-dimensions].numel(), *shape[-dimensions:]


def _usages(model: nn.Module, catalog: Catalog, example: Any, batch_size: int) -> dict[ParameterInfo, Usage]:
    infos = [info for info in catalog.infos.values() if _why_no_kernel(info) is None]
    if example is not None:
        return find_usages(model, infos, example)
    rows = torch.Size([batch_size])
    linear = [info for info in infos if type(info.module) is nn.Linear]
    return {info: Usage([(rows + info.shape[1:], rows + info.shape[:1])]) for info in linear}


def to_sparse_layers(
    model: nn.Module,
    config: ConfigLike | None = None,
    *,
    example: Any = None,
    batch_size: int = 128,
    force: bool = False,
    autocast: torch.dtype | None = None,
) -> Conversion:
    """Prune ``model``, and convert each layer to one that computes only its kept weights, where that is faster.

    Masks alone do not speed up the forward and backward passes; :class:`~regrow.stateful.SparseLinear` and
    :class:`~regrow.stateful.SparseConv2d` do, on the CPU. To train the model, call this before
    you make the optimizer, and give :func:`~regrow.stateful.sparsify` the same config.
    :doc:`/guides/speed-and-memory` says which layers convert, and the returned :class:`~regrow.stateful.Conversion`
    what became of each. A config that does not fit raises a ``ValueError``, and leaves the model unchanged.

    Args:
        model: The module to prune and convert, in place.
        config: A config of :func:`~regrow.stateful.sparsify`, which by default keeps the largest weights. For a
            model that is pruned already, leave it out: the weights' zeros are then the masks. If its algorithm cannot
            train sparse layers, the pruning is left to ``sparsify``.
        example: A batch of inputs, a tuple of the model's arguments, or a dict of its keywords. It is run once, to
            see the size of each layer's input. Without it only ``nn.Linear`` layers convert.
        batch_size: Without an example, how many rows a layer is taken to see at a time.
        force: Whether to convert even where the dense layer is estimated to be faster.
        autocast: The dtype of the ``torch.autocast`` that the model will run under. By default that of the present
            one, if any. The speed of dense layers in ``torch.bfloat16`` depends on the processor.

    Example:
        >>> from regrow.stateful import sparsify, to_sparse_layers
        >>> model = torch.nn.Sequential(torch.nn.Linear(20, 10))
        >>> config = {"algorithm": "rigl", "sparsity": 0.9, "update": {"freq": 100}}
        >>> to_sparse_layers(model, config, force=True).converted
        ('0.weight',)
        >>> optimizer = sparsify(model, torch.optim.Adam(model.parameters()), config)
        >>> model[0]
        SparseLinear(20, 10, kept=20, bias=True)
    """
    batch_size = check_integer("batch_size", batch_size, 1)
    force = check_flag("force", force)
    if autocast not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"autocast is {autocast!r}, but must be a dtype such as torch.bfloat16, or None.")
    if autocast is None:
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float32
    configs = as_configs({"init_method": "from_zeros"} if config is None else config)
    refuse_method(configs, "to_sparse_layers")
    refuse_adapted(model, "to_sparse_layers")
    catalog = Catalog.of(model)
    usages = _usages(model, catalog, example, batch_size)
    check_kernels()
    replicas = Replicas(shared_setting(configs, "process_group"))
    seed = replicas.gather(as_seed(shared_setting(configs, "seed")))[0]
    groups = make_groups(select_by_configs(catalog, list(map(parsed_of, configs))), replicas)

    # An algorithm that needs masked layers must start from the whole weights, and not from layers that come pruned.
    pruned = [group for group in groups if group.config.algorithm is None or not group.config.why_not_compressed()]
    masks, _ = first_masks(pruned, replicas, seed)
    reasons = {}
    for group in groups:
        for weight in group.weights:
            usage = usages.get(weight.info)
            reasons[weight.name] = _why_masked(weight, masks.get(weight), group.config, usage, force, autocast)
    by_rank = [reasons] if example is None else replicas.gather(reasons)  # each rank may have another example
    masked = {name: reason for own in by_rank for name, reason in own.items() if reason}

    converted = [weight for group in groups for weight in group.weights if weight.name not in masked]
    with torch.no_grad():
        commit([*pruning_writes(pruned, masks), *(partial(_convert, weight) for weight in converted)])
    convolutions = [weight.name for weight in converted if len(weight.shape) == 4]
    return Conversion(tuple(weight.name for weight in converted), masked, tuple(convolutions))


def _convert(weight: SparseWeight) -> None:
    if cls := sparse_class(weight.info.module):  # or else it is a sparse layer already
        commit([prepare_sparse(weight.info.module, cls, weight.mask)])
