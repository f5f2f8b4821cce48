"""Read the models and wrappers that regrow 0.1.0 pickled. Those pickles name private modules and classes that are gone.

Each such class is loaded as a bare object with the same attributes, which the ``upgrade`` functions turn into today's
plain state.
"""

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ....pure.schedules.updates import Predicate
from ...inplace.tensors import local

# Private classes that are gone, by their module in regrow.stateful.
_GONE = {
    "optimizers.joining": ["Joiner"],
    "sparsity.budget": ["Budget"],
    "sparsity.catalog": ["Entry"],
    "sparsity.engine": ["Engine"],
    "sparsity.first_cut": ["FirstCut"],
    "sparsity.moments": ["Moments"],
    "sparsity.replicas": ["Replicas"],
    "sparsity.slots": ["MaskSlot", "LayerSlot"],
}
# Public names that have moved, by their old module.
_MOVED = {
    "pure.linear": ["SparseLayout"],
    "pure.masks.budgets": ["erk_budget"],
    "pure.masks.patterns": ["Unstructured", "NOfM", "Blocks", "Channels", "OutputGroups", "InputGroups", "Transposed"],
    "pure.masks.shapers": ["ScoreFlattener", "OutputGroupScoreShaper", "InputGroupScoreShaper"],
    "pure.predicates": ["is_freq_update_step", "is_gmp_update_step", "is_list_update_step"],
    "pure.schedules": [
        *("constant_schedule", "linear_schedule", "exp_schedule", "power_schedule", "cosine_schedule"),
        *("polynomial_schedule", "cycling_schedule", "sequential_schedule"),
    ],
    "stateful.scheduler": ["HyperParameterScheduler"],
    "stateful.sparse_linear": ["SparseLinear"],
    "stateful.sparsity.conversion": ["Conversion"],
    "stateful.sparsity.report": ["Report", "Row"],
}


class _Attributes:
    """Stands in for a class that is gone."""


def provide_old_modules() -> None:
    """Let ``pickle`` find each name in its old module. Call it once the public packages have all their names.

    ``torch.load`` imports each module that a pickle names before any code of regrow sees the data. So those modules
    must be files in their old places, or entries of ``sys.modules``, as here.
    """
    for path, names in _GONE.items():
        _provide(f"regrow.stateful.{path}", dict.fromkeys(names, _Attributes))
    for path, names in _MOVED.items():
        package = sys.modules[f"regrow.{path.partition('.')[0]}"]
        _provide(f"regrow.{path}", {name: getattr(package, name) for name in names})
    _provide("regrow.stateful.schedules", {"_Predicate": Predicate})


def _provide(name: str, contents: Mapping[str, Any]) -> None:
    module = sys.modules.setdefault(name, ModuleType(name))
    vars(module).update(contents)


def without_caches(state: dict[str, Any]) -> dict[str, Any]:
    """The state of an optimizer or a sparse layer, less what 0.1.0 stored of its caches."""
    return {key: value for key, value in state.items() if key not in ("_joiner", "_kept", "_factors")}


def upgrade_wrapper(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a ``SparsityWrapperOptimizer``, in today's form."""
    return {**state, "configs": state["rules"]} if "rules" in state else state


def upgrade_sparsity(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a ``SparsityOptimizer``, in today's form."""
    if "_engine" not in state:
        return state
    engine, cut = state["_engine"], vars(state["_engine"].cut)
    slots = [slot for budget in engine.budgets for slot in budget.slots]
    untouched = all(float(local(slot.param).detach().sum().real) == total for slot, total in cut["_left"].items())
    mismatched = vars(engine)["_verdict"]
    check = {
        "pending": engine.unchecked,
        "mismatched": None if mismatched is None else [slot.name for slot in mismatched],
        "first_counts": {slot.name: count for slot, count in cut["_kept"].items()} if untouched else {},
        "denser": cut["_denser"] if untouched else [],
    }
    run = {
        "seed": engine.seed,
        "step": engine.step,
        "process_group": engine.replicas.group,
        "ranks_agree": engine.ranks_agree,
        "updates": [budget.updates for budget in engine.budgets],
        "weights": {slot.name: {"target": slot.target, "loaded_mask": vars(slot).get("expected")} for slot in slots},
        "managed": [(moments.optimizer, moments.names) for moments in engine.managed],
        "check": check,
    }
    parameters = [{k: v for k, v in vars(entry).items() if k != "owner"} for entry in state["_entries"].values()]
    return {**{k: v for k, v in state.items() if k[0] != "_"}, "parameters": parameters, "run": run}
