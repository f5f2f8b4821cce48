"""Let public classes and functions go by their public names."""

import inspect
import sys


def publish(package_name: str) -> None:
    """Make the package the ``__module__`` of what its ``__all__`` lists. A pickle then names no file that may move."""
    package = sys.modules[package_name]
    for name in package.__all__:
        value = getattr(package, name)
        if inspect.isclass(value) or inspect.isfunction(value):
            value.__module__ = package_name
