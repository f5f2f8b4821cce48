"""The ways to run a pure rule in place. A bucket of parameters goes to the first back end that supports it."""

from .accelerator import AcceleratorBackend
from .compiled import CompiledBackend
from .direct import DirectBackend
from .jobs import StepBackend
from .portable import PortableBackend


def make_backends() -> list[StepBackend]:
    """Fresh back ends for one optimizer, fastest first. The last supports every bucket."""
    portable = PortableBackend()
    return [CompiledBackend(portable), portable, AcceleratorBackend(), DirectBackend()]
