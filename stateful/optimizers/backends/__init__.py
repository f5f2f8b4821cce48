"""The ways to run a pure rule in place. A batch of parameters goes to the first back end that supports it."""

from .accelerator import AcceleratorBackend
from .batch import StepBackend
from .compiled import CompiledBackend
from .direct import DirectBackend
from .portable import PortableBackend


def make_backends() -> list[StepBackend]:
    """Fresh back ends for one optimizer, fastest first. The last supports every batch."""
    portable = PortableBackend()
    return [CompiledBackend(portable), portable, AcceleratorBackend(), DirectBackend()]
