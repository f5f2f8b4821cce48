"""Tell from a tensor's name and shape whether a layer multiplies its input by it, and which layer gives the outputs."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..masks.structure.axes import Axes
from ..torch_private import constant_when_compiled

TORCH_WEIGHT = re.compile(r"weight(_(ih|hh|hr)(_l\d+(_reverse)?)?)?|(in|q|k|v)_proj_weight")
_NO_WEIGHT = re.compile(
    r"(^|_)(token|bias|biase|table|pos|position|positional|gain|scale|gamma|beta|shift|offset|codebook|latent|prompt"
    r"|register|queries|a_log)s?(_|\d|$)"
)
_WEIGHT = re.compile(r"^(w|weight)(_|\d)|(^|_)(w|weight|proj|projection|kernel|matrix)s?\d*$")
_LOOKUP_OR_NORM = re.compile(r"emb|norm|(^|\.)(wte|wpe|ln(_?\w)?)\.", re.IGNORECASE)
_OTHER_LOOKUP = re.compile(r"(^|\.)(model\.shared|^shared|\w*_bias)\.weight$")  # as in T5 and BART
_HEAD = re.compile(r"(^|\.)(\w*_)?(head|classifier|logits|score|qa_outputs)\.")


class Role(NamedTuple):
    """What a layer does with a parameter. ``axes`` is ``None`` unless it multiplies its input by it."""

    axes: Axes | None = None
    guessed: bool = False


def role_by_name(name: str, shape: Sequence[int]) -> Role:
    """The role of a tensor whose module is unknown. One called ``weight`` is taken to be in a layer of ``torch.nn``."""
    key = _own_name(name)
    kind = _kind_of(name)
    if len(shape) < 2 or kind == "lookup or norm":
        return Role()
    if kind == "torch weight":
        is_gain = len(shape) == 4 and tuple(shape[:3]) == (1, 1, 1)
        return Role() if is_gain else Role(Axes())
    if kind != "w" and not looks_like_a_weight(key, shape):
        return Role()
    if len(shape) == 3 and "expert" in name.lower():
        return Role(Axes(stack=0, outputs=1, inputs=2), guessed=True)
    return Role(Axes(), guessed=True)


def looks_like_a_weight(key: str, shape: Sequence[int]) -> bool:
    """Whether a bare parameter is a weight. One that broadcasts, or is a vector with padded dimensions, is not."""
    if len([size for size in shape if size > 1]) < 2:
        return False
    said = _name_says_weight(key)
    if said is not None:
        return said
    return len(shape) == 2 or shape[0] > 1


@constant_when_compiled
def _name_says_weight(key: str) -> bool | None:
    if _WEIGHT.search(key.lower()):
        return True
    return False if _NO_WEIGHT.search(key.lower()) else None


@constant_when_compiled
def _own_name(name: str) -> str:
    """The last part of a name that is no index."""
    return next((part for part in reversed(name.split(".")) if not part.isdigit()), "weight")


@constant_when_compiled
def _kind_of(name: str) -> str:
    if _LOOKUP_OR_NORM.search(name) or _OTHER_LOOKUP.search(name):
        return "lookup or norm"
    if TORCH_WEIGHT.fullmatch(_own_name(name)):
        return "torch weight"
    return "w" if re.fullmatch(r"[wW]\d*", _own_name(name)) else "other"


@constant_when_compiled
def output_names(weights: tuple[str, ...]) -> tuple[str, ...]:
    """Of a model's ``weights``, the last one in each module that is called a head, or without one the last of all."""
    last_in_head = {}
    for name in weights:
        if head := _HEAD.search(name):
            last_in_head[name[: head.end()]] = name
    return tuple(last_in_head.values()) or weights[-1:]
