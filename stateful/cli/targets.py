"""The user's own model, data, loss and callbacks, named in a config as ``module:callable``."""

import contextlib
import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ...pure.checks import a_type, suggestion


def call_target(key: str, section: Mapping[str, Any], folder: str) -> Any:
    """Import the section's ``target``, looking in ``folder`` first, and call it with its ``args``."""
    target = _find(key, section["target"], folder)
    with explain_errors(f"{key}.target {section['target']!r} failed"):
        return target(**section["args"])


def make_loss_target(section: Mapping[str, Any], folder: str) -> Any:
    """A loss target either makes the loss from its ``args``, or is the loss, and takes them after output and target."""
    target = _find("loss", section["target"], folder)
    try:
        parameters = inspect.signature(target).parameters.values()
    except (TypeError, ValueError):  # a function that is written in C may have no signature
        return functools.partial(target, **section["args"])
    required = {p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    takes_output_and_target = hasattr(target, "forward") or len(required - section["args"].keys()) >= 2
    if takes_output_and_target and not inspect.isclass(target):
        return functools.partial(target, **section["args"]) if section["args"] else target
    return call_target("loss", section, folder)


@contextlib.contextmanager
def explain_errors(what: str) -> Iterator[None]:
    """Turn any failure of the user's code into one message, which keeps the line that failed."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = Path(__file__).parents[2]
        libraries = (str(ours / "pure"), str(ours / "stateful"), sys.prefix, sys.base_prefix, "<")
        theirs = [frame for frame in frames if not frame.filename.startswith(libraries)]
        place = f" ({theirs[-1].filename}, line {theirs[-1].lineno})" if theirs else ""
        kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
        raise ValueError(f"{what}: {kind}{error}{place}") from error


def _find(key: str, target: object, folder: str) -> Callable[..., Any]:
    module_name, _, attribute = (part.strip() for part in str(target).partition(":"))
    if not (isinstance(target, str) and module_name and attribute):
        raise ValueError(f"{key}.target is {target!r}, but must be 'module:callable', such as 'my_code:MyClass'.")
    if folder not in sys.path:
        sys.path.insert(0, folder)
        importlib.invalidate_caches()
    with explain_errors(f"{key}.target is {target!r}, but {module_name!r} cannot be imported from {folder}"):
        found: Any = importlib.import_module(module_name)
    where = getattr(found, "__file__", None) or module_name
    for name in attribute.split("."):
        if not hasattr(found, name):
            raise ValueError(f"{key}.target is {target!r}, but {where} has no {name!r}.{suggestion(name, dir(found))}")
        found = getattr(found, name)
    if not callable(found):
        raise ValueError(f"{key}.target is {target!r}, which is {a_type(found)}, but must be callable.")
    return found
