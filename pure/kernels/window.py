"""The window that a convolution slides over its images."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

Window: TypeAlias = Sequence[int] | None
"""As an operator takes it: both axes as ten numbers, the height's first. A linear layer has ``None``."""


class Axis(NamedTuple):
    """The window along the height or the width, with the zeros added ``before`` and ``after`` the image."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    def output_size(self, size: int) -> int:
        """How many places the window takes along an image of ``size``."""
        return (self.before + size + self.after - self.dilation * (self.kernel - 1) - 1) // self.stride + 1


def axes_of(window: Sequence[int]) -> tuple[Axis, Axis]:
    return Axis(*window[:5]), Axis(*window[5:])
