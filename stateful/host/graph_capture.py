"""Refuse to be recorded into a device graph."""

import torch


def refuse_graph_capture(what: str) -> None:
    """A replay repeats the kernels alone, so whatever a step counts or decides on the host would stand still."""
    for name, backend in (("CUDA", torch.cuda), ("XPU", torch.xpu)):
        if backend.is_available() and backend.is_current_stream_capturing():
            raise RuntimeError(
                f"{what} cannot be captured in a {name} graph, because it counts its steps on the host. Capture the "
                "forward and backward passes alone, as torch.cuda.make_graphed_callables does, and step outside them."
            )
