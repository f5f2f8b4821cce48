"""Which parameters become sparse."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from ..checks import suggestion
from .catalog import Entry


def names_of(entries: Sequence[Entry]) -> str:
    """List the names for a message."""
    names = [entry.name for entry in entries]
    return ", ".join(names[:60]) + (f", and {len(names) - 60} more" if len(names) > 60 else "") if names else "none"


def _matcher(key: str, value: Any) -> Callable[[Entry], bool]:
    if callable(value):
        return lambda entry: bool(value(entry.name, entry.param))
    globs = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(glob, str) for glob in globs):
        raise ValueError(f"{key} is {value!r}, but must be a glob, a list of globs, or a function of name and tensor.")
    return lambda entry: any(name == glob or fnmatchcase(name, glob) for name in entry.names for glob in globs)


def no_match(key: str, value: Any, entries: Sequence[Entry]) -> ValueError:
    """The error for a filter that leaves nothing."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    hint = suggestion(first, [entry.name for entry in entries]) if isinstance(first, str) else ""
    return ValueError(f"{key} is {value!r}, which matches no parameter. The names are: {names_of(entries)}.{hint}")


def check_names(settings: Mapping[str, Any], known: Sequence[Entry]) -> None:
    """Refuse an ``exclude``, or a given mask, that names nothing: a typo there would prune the wrong weights."""
    exclude, masks = settings.get("exclude"), settings.get("init_method")
    if exclude and not callable(exclude) and not any(map(_matcher("exclude", exclude), known)):
        raise no_match("exclude", exclude, known)
    names = {name for entry in known for name in entry.names}
    for name in masks if isinstance(masks, Mapping) else ():
        if name not in names:
            raise no_match("A name in init_method", name, known)


def select(entries: Iterable[Entry], settings: Mapping[str, Any]) -> list[Entry]:
    """Apply ``param_filter``, or the default rule, and then ``exclude``. A given mask adds to the default."""
    param_filter, exclude, masks = (settings.get(key) for key in ("param_filter", "exclude", "init_method"))
    given = masks if isinstance(masks, Mapping) else {}
    if param_filter is None:
        chosen = [entry for entry in entries if entry.by_default or any(name in given for name in entry.names)]
    else:
        chosen = list(filter(_matcher("param_filter", param_filter), entries))
    excluded = _matcher("exclude", () if exclude is None else exclude)
    return [entry for entry in chosen if not excluded(entry)]


def nothing_selected(settings: Mapping[str, Any], entries: Sequence[Entry]) -> ValueError:
    """The error for settings that select none of ``entries``."""
    if settings.get("exclude") and select(entries, {**settings, "exclude": None}):
        return ValueError(f"exclude is {settings['exclude']!r}, which leaves no parameter of: {names_of(entries)}.")
    if settings.get("param_filter") is not None:
        return no_match("param_filter", settings["param_filter"], entries)
    return ValueError(
        "No parameter is left that is sparse by default, as weights of two or more dimensions outside embeddings and "
        f"norms are. Choose with param_filter among: {names_of(entries)}."
    )
