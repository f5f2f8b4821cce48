"""Refuse weights in which a mask would not do what the config says."""

from collections.abc import Sequence

from ...pure import Blocks, Pattern, Unstructured
from ...pure.checks import listed
from .info import ParameterInfo, is_quantized


def check_not_quantized(infos: Sequence[ParameterInfo]) -> None:
    if names := [info.name for info in infos if is_quantized(info.param)]:
        raise ValueError(
            f"The weights of {listed(names)} are quantized or are integers, so their stored values cannot be ranked "
            "or set to zero. Prune the model before it is quantized, or leave them as they are with exclude."
        )


def refuse_sparse_layers(infos: Sequence[ParameterInfo]) -> None:
    for info in infos:
        if info.layer is not None:
            raise ValueError(
                f"{info.name!r} is a sparse layer, which cannot be pruned further in place. Call "
                "to_dense_layers(model) first, or exclude it."
            )


def check_maskable(infos: Sequence[ParameterInfo], pattern: Pattern) -> None:
    """Raise a ``ValueError`` for the first kind of fault, which names all the weights that have it."""
    if unknown := [info for info in infos if info.guessed and _depends_on_axes(pattern, info)]:
        names = [info.name for info in unknown]
        raise ValueError(
            f"Nothing says which dimensions of {listed(names)} are inputs, so the pattern cannot be laid along them. "
            "Pass the model itself, and give the module an attribute such as "
            f"sparsity_axes = {{{names[0].rpartition('.')[2]!r}: regrow.pure.{unknown[0].axes}}}, or use exclude."
        )
    if chains := {info.name: info.chain for info in infos if info.chain is not None and not info.keeps_zeros}:
        kinds = {type(step).__name__.lstrip("_") for chain in chains.values() for step in chain.children()}
        raise ValueError(
            f"The parametrization of {listed(list(chains))} ({', '.join(sorted(kinds))}) does not keep zeros, so "
            "pruning would change the layer's weight without making it sparse. Remove the parametrization, or name "
            "the parameter in exclude."
        )
    if names := [info.name for info in infos if info.gain is not None and info.module is None]:
        raise ValueError(
            f"Weight normalization gives NaN once a row of {listed(names)} has no weight left. Pass the model, and "
            "not only its parameters, so that such a row gives zeros."
        )


def _depends_on_axes(pattern: Pattern, info: ParameterInfo) -> bool:
    is_square = isinstance(pattern, Blocks) and pattern.rows == pattern.columns and len(info.shape) == 2
    return pattern != Unstructured() and not is_square
