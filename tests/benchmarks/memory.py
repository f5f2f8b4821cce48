"""Memory: python -m tests.benchmarks.memory [too_large] [sizes] [scaling] [peaks] [units]"""

import resource
import sys
import tempfile
import time
from functools import partial
from itertools import accumulate
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from regrow.stateful import (
    Adagrad,
    AdamW,
    SparseLinear,
    load_compact,
    prune,
    save_compact,
    shrink,
    sparsify,
    to_sparse_layers,
)
from regrow.stateful.training import LogSparsity, OptimizerCallback, Trainer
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


def peak_ratios(width, config, make=AdamW, convert=False):
    """The peaks of ``sparsify``, or of ``to_sparse_layers``, and of a step with an update, over the dense weight."""
    model = nn.Linear(width, width, bias=False)
    config, dense, made = {"sparsity": 0.9, "update": {"freq": 2}, **config}, model.weight.nbytes, []
    first = peak_bytes(lambda: to_sparse_layers(model, config, force=True)) if convert else 0
    inner = make(model.parameters())
    first = max(first, peak_bytes(lambda: made.append(sparsify(model, inner, config))))
    for _ in range(2):  # torch's optimizers make their state in the first step
        made[0].zero_grad()
        model(torch.randn(8, width)).square().sum().backward()
        update = peak_bytes(made[0].step)
    assert made[0].sparsity_optimizer.updates == 1
    return first / dense, update / dense


def peaks():
    head("100M weights at 90%: peak above what is held, of the dense weight", "Pruning", "A step with an update")
    rigl, fused = {"algorithm": "rigl"}, partial(torch.optim.AdamW, fused=True)
    for name, *arguments in (
        ("masked, RigL", rigl),
        ("masked, RigL, global budget", {**rigl, "distribution": "global"}),
        ("masked, RigL, around torch's fused AdamW", rigl, fused),
        ("masked, SET", {"algorithm": "set"}),
        ("masked, GMP", {"algorithm": "gmp"}),
        ("packed, RigL", {**rigl, "packed": True}),
        ("`SparseLinear`, RigL", rigl, AdamW, True),
        ("`SparseLinear`, SET", {"algorithm": "set"}, AdamW, True),
    ):
        row(name, *map(times, peak_ratios(10_000, *arguments)))


def unit_peak_ratios(model, example):
    """The peaks of the functions that remove a quarter of the units, over the model's size."""
    config = {"sparsity": 0.25, "pattern": "units", "init_method": "topk", "example": example}
    calls = {
        "prune": partial(prune, model, config),
        "shrink": partial(shrink, model, example),
        "sparsify": partial(sparsify, model, torch.optim.SGD(model.parameters()), config),
    }
    size = sum(param.nbytes for param in model.parameters())
    return {name: peak_bytes(call) / size for name, call in calls.items()}


def units():
    from transformers import AutoModelForCausalLM, LlamaConfig

    head("Units of a Llama of 57M weights in bfloat16", "Peak above what is held, of the model")
    sizes = {"hidden_size": 768, "intermediate_size": 2304, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = LlamaConfig(vocab_size=96, num_hidden_layers=8, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, ratio in unit_peak_ratios(model, torch.randint(96, (1, 4))).items():
        row(f"`{name}`", times(ratio))


def too_large():
    """It reads the peak of the whole process, so it runs before the other parts."""
    head("200,000 × 50,000 at 99.9%, AdamW, batch 32", "Seconds", "Peak RSS so far, GB")
    unit = 1 if sys.platform == "darwin" else 1024

    def stage(name, function):
        began = time.perf_counter()
        result = function()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        row(name, f"{time.perf_counter() - began:.2f}", f"{peak / 1e9:.2f}")
        return result

    def build(seed):
        model = SparseLinear.random(50_000, 200_000, 0.999, seed=seed)
        config = {"algorithm": "set", "sparsity": 0.999, "update": {"freq": 3}}
        optimizer = sparsify(model, AdamW(model.parameters()), config)
        return Trainer(model, nn.functional.mse_loss, [OptimizerCallback(optimizer), LogSparsity()])

    batches = [(torch.randn(32, 50_000), torch.randn(32, 200_000))]
    first = stage("build and `sparsify`", partial(build, 0))
    for steps, name in enumerate(("the first step", "a step", "a step with an update"), 1):
        stage(name, partial(first.fit, batches, steps=steps))
    stage("`report`", first.optimizer.report)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, compact = Path(folder, "checkpoint.pt"), Path(folder, "model.compact.safetensors")
        stage("save a checkpoint", partial(first.save_checkpoint, checkpoint))
        stage("`save_compact`", partial(save_compact, first.model, compact))
        second = stage("build a second beside it", partial(build, 1))
        stage("`load_compact` into that", lambda: second.model.load_state_dict(load_compact(compact)))
        stage("load the checkpoint into that", partial(second.load_checkpoint, checkpoint))
        stage("train it through an update", partial(second.fit, batches, steps=6))
        print(f"\nThe checkpoint has {checkpoint.stat().st_size:,} bytes, the compact file {compact.stat().st_size:,}.")


if __name__ == "__main__":
    start()
    for part in (too_large, sizes, scaling, peaks, units):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
