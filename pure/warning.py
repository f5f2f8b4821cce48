"""The one kind of warning."""

import inspect
import warnings


class SparsityWarning(UserWarning):
    """The category of regrow's warnings: something is allowed, but almost surely not what was meant.

    Args:
        message: What happened, in which layer, and what to do about it.

    Example:
        To turn these warnings into errors:

        >>> import warnings
        >>> from regrow.pure import SET, SGD, Channels, Recipe, SparsityWarning, sparse_init
        >>> recipe = Recipe(SGD, SET, pattern=Channels())
        >>> with warnings.catch_warnings(action="error", category=SparsityWarning):
        ...     sparse_init({"w": torch.ones(2, 2)}, recipe, sparsity=0.5)  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        regrow.pure.SparsityWarning: The pattern 'channels' is regrown in 'w'. ...
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)


def warn(message: str) -> None:
    """Give a :class:`SparsityWarning`, from the line of the user's code that led to it."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("regrow.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, SparsityWarning, stacklevel=level)
