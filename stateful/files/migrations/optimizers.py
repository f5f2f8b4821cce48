"""Go on with the optimizers that earlier releases stored."""

from collections.abc import Mapping
from typing import Any

from ....pure.optimizers.adafactor import ADAFACTOR

_ONCE_TORCHS = ("nadam", "radam", "adamax", "adadelta", "asgd", "rprop", "adafactor", "muon")
_ONLY_TORCH_TAKES = {"foreach", "fused", "capturable", "differentiable"}


def upgrade_optimizer_section(section: Mapping[str, Any]) -> dict[str, Any]:
    """The ``optimizer`` section of a stored run, in which a name such as ``nadam`` may have meant torch's class.

    regrow's class loads that state too, so torch's is needed only for the arguments that it alone takes.
    """
    name = str(section.get("type"))
    if name.lower() in _ONCE_TORCHS and _ONLY_TORCH_TAKES & section.keys():
        return {**section, "type": f"torch.{name}"}
    return dict(section)


def upgrade_rule(state: dict[str, Any]) -> dict[str, Any]:
    """The state of a pickled optimizer. Adafactor's rule was stored without ``factor`` and ``unfactor``."""
    rule = state.get("rule")
    if rule is not None and rule.update is ADAFACTOR.update and "factor" not in vars(rule):
        return {**state, "rule": ADAFACTOR}
    return state
