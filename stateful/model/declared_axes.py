"""Read ``sparsity_axes``, the attribute by which a module says what its own or its children's parameters are."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from torch import nn

from ...pure import Axes
from ...pure.parameters.roles import Role
from .names import clean_modules, join


class DeclaredRoles:
    """All that the modules of a model say. An outer module overrides an inner one, and an earlier entry a later one."""

    def __init__(self, model: nn.Module) -> None:
        self._axes: dict[str, Axes | None] = {}
        for path, module in clean_modules(model):
            if (declared := getattr(module, "sparsity_axes", None)) is None:
                continue
            if not isinstance(declared, Mapping) or not all(
                isinstance(glob, str) and isinstance(axes, Axes | None) for glob, axes in declared.items()
            ):
                raise ValueError(
                    f"{join(path, 'sparsity_axes')} is {declared!r}, but must map parameter names to a "
                    "regrow.pure.Axes, or to None for a parameter that should stay dense."
                )
            for glob, axes in declared.items():
                self._axes.setdefault(join(path, glob), axes)
        self._unused = dict.fromkeys(self._axes)

    def role_of(self, name: str, shape: Sequence[int]) -> Role | None:
        """The role that was given for ``name``, if one was."""
        globs = [glob for glob in self._axes if glob == name or fnmatchcase(name, glob)]
        if not globs:
            return None
        for glob in globs:
            self._unused.pop(glob, None)
        if (axes := self._axes[globs[0]]) is not None:
            try:
                axes.sizes(shape)
            except ValueError as error:
                raise ValueError(f"sparsity_axes does not fit {name!r}. {error}") from None
        return Role(axes)

    def check_all_used(self) -> None:
        """Refuse a name that no parameter has: with that typo a pattern would lie along the wrong axis."""
        if self._unused:
            raise ValueError(f"sparsity_axes names {next(iter(self._unused))!r}, which matches no parameter.")
