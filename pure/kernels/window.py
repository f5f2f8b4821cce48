"""The window that a convolution slides over its images."""

from collections.abc import Sequence
from typing import NamedTuple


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
    """An operator takes both axes as one list of ten numbers, the height's first."""
    return Axis(*window[:5]), Axis(*window[5:])
