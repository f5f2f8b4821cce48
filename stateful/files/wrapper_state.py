"""The layout of a wrapper's ``state_dict``: the inner optimizer's, and the sparsity state."""

from collections.abc import Mapping
from typing import Any


def with_sparsity(state_dict: dict[str, Any], sparsity: dict[str, Any]) -> dict[str, Any]:
    """Add the sparsity state at the top, and in the first group, the only place that distributed checkpoints keep."""
    first, *others = state_dict["param_groups"]
    return {**state_dict, "param_groups": [{**first, "sparsity": sparsity}, *others], "sparsity": sparsity}


def split_sparsity(state_dict: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """Undo :func:`with_sparsity`. The sparsity state of a dense optimizer's dict is ``None``."""
    inner = {key: value for key, value in state_dict.items() if key != "sparsity"}
    groups = state_dict.get("param_groups")
    if not groups or not isinstance(groups, list | tuple):  # a load hook may yet make sense of it
        return inner, state_dict.get("sparsity")
    inner["param_groups"] = [{key: value for key, value in group.items() if key != "sparsity"} for group in groups]
    sparsity = state_dict.get("sparsity", groups[0].get("sparsity"))
    if any(isinstance(key, str) for key in groups[0]["params"]):  # only distributed checkpoints name the parameters
        inner.setdefault("state", {})  # gathering one drops an empty "state"
        if sparsity is None:
            raise ValueError(
                "This state_dict names its parameters and has no 'sparsity', as after flatten_optimizer_state_dict, "
                "which withholds the masks. Load without that option; for a dense checkpoint, load before sparsify."
            )
    return inner, sparsity
