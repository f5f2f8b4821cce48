"""One message for packages that only an extra of regrow installs."""

from importlib.util import find_spec

_DISTRIBUTIONS = {"sklearn": "scikit-learn", "yaml": "pyyaml"}


def require(purpose: str, *modules: str, extra: str = "train") -> None:
    """Raise an ``ImportError`` that names every missing module, and the extra that brings them."""
    missing = [_DISTRIBUTIONS.get(module, module) for module in modules if find_spec(module) is None]
    if missing:
        raise ImportError(
            f"{purpose} needs {', '.join(missing)}. Install regrow with its {extra!r} extra "
            f'(in a checkout: pip install ".[{extra}]").'
        )
