"""Match the names in a weight file with those of a model."""

from collections.abc import Collection

import torch

from ..model.catalog import describe


def match_names(wanted: Collection[str], offered: Collection[str]) -> dict[str, str]:
    """Pair as many ``wanted`` names with ``offered`` ones as one change of prefix allows.

    Wrappers such as DDP and ``torch.compile`` add to names, and so does a module that holds the model, as in Lightning.
    """
    best = {name: name for name in wanted if name in offered}
    if len(best) == len(wanted):
        return best
    ours, theirs = _without_wrappers(wanted), _without_wrappers(offered)
    changes = [("", prefix) for prefix in _prefixes(theirs)] + [(prefix, "") for prefix in _prefixes(ours)]
    for old, new in changes:
        renamed = {name: new + clean.removeprefix(old) for clean, name in ours.items() if clean.startswith(old)}
        pairs = {name: theirs[clean] for name, clean in renamed.items() if clean in theirs}
        best = max(best, pairs, key=len)
    return best


def _without_wrappers(names: Collection[str]) -> dict[str, str]:
    """A dict from each name as ``sparsify`` gives it to that name as it is in ``names``."""
    infos = describe([(name, torch.empty(0, device="meta")) for name in names])
    return {info.name: name for info, name in zip(infos, names, strict=True)}


def _prefixes(names: Collection[str]) -> list[str]:
    """The empty prefix, and then the first one, two and three parts of each name."""
    prefixes = [""]
    for depth in (1, 2, 3):
        prefixes += [".".join(name.split(".")[:depth]) + "." for name in names if name.count(".") >= depth]
    return list(dict.fromkeys(prefixes))
