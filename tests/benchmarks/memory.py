"""Sizes against dense, and growth at ten times the parameters: python -m tests.benchmarks.memory"""

import tempfile
from itertools import accumulate
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from regrow.stateful import Adagrad, AdamW, save_compact, sparsify, to_sparse_layers
from tests.benchmarks.fashion import network
from tests.benchmarks.timing import head, medians, ms, row, start, times

PEER = "dense `torch.optim.AdamW`"


def sizes():
    head("At 90%", "Of dense", "Masks, of dense")
    for make in (AdamW, Adagrad):
        model = nn.Linear(768, 3072, bias=False)
        inner = make(model.parameters())
        dense = sum(value.nbytes for value in inner.state[model.weight].values())
        report = sparsify(model, inner, {"sparsity": 0.9, "packed": True}).report()
        masks = report.selected.size
        row(
            f"{make.__name__}, packed moments and indices",
            f"{(report.optimizer_bytes - masks) / dense:.3f}×",
            f"{masks / dense:.3f}×",
        )
    model = network(784, 300, 100, 10)
    sparsify(model, AdamW(model.parameters()), 0.9)
    with tempfile.TemporaryDirectory() as folder:
        save_compact(model, path := Path(folder, "model.safetensors"))
        ratio = path.stat().st_size / len(safetensors.torch.save(model.state_dict()))
    row("784-300-100-10, compact file", f"{ratio:.3f}×", "included")


def peak_bytes(function):
    """The most that torch's allocator holds during a call, beyond what it held before."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate((event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())), initial=0))


def stepper(width, form, updates):
    """One layer, so that ten times the parameters is one tensor ten times as large."""
    model = nn.Linear(width, width, bias=False)
    config = {"algorithm": "rigl", "sparsity": 0.9, "update": lambda step: updates, "packed": form == "packed"}
    if form == "`SparseLinear`":
        to_sparse_layers(model, config)
    optimizer = (
        torch.optim.AdamW(model.parameters()) if form == PEER else sparsify(model, AdamW(model.parameters()), config)
    )
    x = torch.randn(64, width)

    def backward():
        optimizer.zero_grad()
        model(x).square().sum().backward()

    return backward, optimizer.step


def scaling():
    head("4.2M → 42M weights", "ms", "Time grows", "Peak MB", "Peak grows")
    for form in (PEER, "masked", "packed", "`SparseLinear`"):
        for updates in (False,) if form == PEER else (False, True):
            (small_backward, small), (large_backward, large) = (stepper(width, form, updates) for width in (2048, 6476))
            seconds = medians({1: small_backward, "small": small, 2: large_backward, "large": large}, rounds=5)
            small_backward(), large_backward()
            peaks = peak_bytes(small), peak_bytes(large)
            row(
                f"{form}, {'a step with an update' if updates else 'a step'}",
                f"{ms(seconds['small'])} → {ms(seconds['large'])}",
                times(seconds["large"] / seconds["small"]),
                f"{peaks[0] / 1e6:.1f} → {peaks[1] / 1e6:.1f}",
                times(peaks[1] / peaks[0]),
            )


if __name__ == "__main__":
    start()
    sizes()
    scaling()
