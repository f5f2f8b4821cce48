"""Warn of settings that are legal, but almost surely wrong for this model."""

from collections.abc import Sequence

from ...pure import Algorithm, Channels, Pattern, Unstructured
from ...pure.validation import listed
from ...pure.warning import warn
from .info import ParameterInfo


def warn_of_doubtful_weights(chosen: Sequence[tuple[ParameterInfo, Pattern, Algorithm | None]]) -> None:
    """Give one warning of each kind, for all the weights that it concerns."""
    if names := [info.name for info, pattern, _ in chosen if info.is_output and isinstance(pattern, Channels)]:
        warn(
            f"The pattern 'channels' prunes whole outputs of {listed(names)}, which seems to be the output layer: "
            f"those classes or targets get only their bias. Leave it dense with exclude={names}."
        )
    if guessed := [info for info, pattern, _ in chosen if info.guessed and pattern != Unstructured()]:
        warn(
            f"Nothing says which dimensions of {listed([info.name for info in guessed])} are inputs, so the pattern "
            f"may lie along the wrong ones. {guessed[0].name!r} is taken as {guessed[0].axes}. Set sparsity_axes on "
            "the module, and pass the model itself."
        )
    if names := [info.name for info, *_ in chosen if not info.keeps_zeros]:
        warn(
            f"The parametrization of {listed(names)} ({_kinds(chosen)}) does not keep zeros: the parameter is pruned, "
            "but the weight that the layer uses is not. Remove the parametrization, or name the parameter in exclude."
        )
    if names := [info.name for info, *_ in chosen if info.gain is not None and info.module is None]:
        warn(
            f"Weight normalization gives NaN once a row of {listed(names)} has no weight left. Pass the model, and "
            "not only its parameters, so that such a row gives zeros."
        )


def _kinds(chosen: Sequence[tuple[ParameterInfo, Pattern, Algorithm | None]]) -> str:
    chains = [info.chain for info, *_ in chosen if info.chain is not None and not info.keeps_zeros]
    return ", ".join(dict.fromkeys(type(step).__name__.lstrip("_") for chain in chains for step in chain.children()))
