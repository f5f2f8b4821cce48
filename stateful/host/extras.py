"""One message for packages that only an extra of regrow installs."""

import re
from importlib.metadata import version
from importlib.util import find_spec

_DISTRIBUTIONS = {"sklearn": "scikit-learn", "yaml": "pyyaml"}
_OLDEST = {
    # Before 5.5, Transformers can run a model's code despite trust_remote_code=False. 5.5 cannot keep it all on disk.
    "transformers": (5, 27),
    "accelerate": (1, 16),
    "peft": (0, 22),  # regrow relies on which entries of a state_dict this one saves
}


def require(purpose: str, *modules: str, extra: str = "train") -> None:
    """Raise an ``ImportError`` that names every module that is missing or too old, and the extra that brings them."""
    missing = [_DISTRIBUTIONS.get(module, module) for module in modules if find_spec(module) is None]
    for module, oldest in _OLDEST.items():
        if module in modules and module not in missing:
            installed = version(module)
            if tuple(map(int, re.findall(r"\d+", installed))) < oldest:
                missing.append(f"{module} {oldest[0]}.{oldest[1]} or later, not {installed}")
    if missing:
        raise ImportError(
            f"{purpose} needs {', '.join(missing)}. Install regrow with its {extra!r} extra "
            f'(in a checkout: pip install ".[{extra}]").'
        )
