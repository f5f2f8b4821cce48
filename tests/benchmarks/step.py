"""The optimizer's step against torch's fastest dense one: python -m tests.benchmarks.step [OPTIMIZER ...]"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from unittest import mock

import torch
from torch import nn

from regrow import stateful
from regrow.pure.kernels.choice import uses_compiled
from tests.benchmarks.timing import head, medians, ms, row, start, times

OPTIONS = {"Adagrad": {}, "AdamW": {}, "Adam": {}, "RMSprop": {}, "SGD": {"momentum": 0.9}}
BLOCK = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]
MODELS = {"large": ("8 tensors, 14M weights", BLOCK * 2), "small": ("400 tensors of 64 × 64", [(64, 64)] * 400)}
FORMS = ["Ours, dense", "Ours, masked", "Ours, packed", "Wrapped", "Hooks"]


def make(name, shapes, library, config=None, **options):
    model = nn.ParameterList(torch.randn(shape) for shape in shapes)
    for param in model:
        param.grad = torch.randn_like(param)
    optimizer = getattr(library, name)(model.parameters(), **OPTIONS[name], **options)
    return model, optimizer if config is None else stateful.sparsify(model, optimizer, config)


def fastest_options(name):
    return {"foreach": False} if name == "RMSprop" else {"fused": True}


def forms(name, shapes, sparsity):
    """By form: what is timed, and what comes before that, untimed."""

    def step(library, config=None, **options):
        model, optimizer = make(name, shapes, library, config, **options)
        return lambda model=model: optimizer.step()

    hooked, optimizer = make(name, shapes, stateful, sparsity)
    dense = [param.grad.clone() for param in hooked]

    def backward():
        for param, grad in zip(hooked, dense, strict=True):
            param.grad.copy_(grad)

    def hooks(optimizer=optimizer):
        for param in hooked:
            for hook in (param._post_accumulate_grad_hooks or {}).values():
                hook(param)

    steps = [
        step(stateful),
        step(stateful, sparsity),
        step(stateful, {"sparsity": sparsity, "packed": True}),
        step(torch.optim, sparsity, **fastest_options(name)),
    ]
    return dict(zip(FORMS, [*steps, hooks], strict=True)), backward


def with_kernels(kernels, function):
    def run():
        os.environ["REGROW_KERNELS"] = kernels
        function()

    return run


def compare(name, shapes, sparsity, kinds, rounds):
    contenders = {"default": make(name, shapes, torch.optim)[1].step}
    if name != "RMSprop":
        contenders["fused"] = make(name, shapes, torch.optim, fused=True)[1].step
    for kernels in kinds:
        functions, backward = forms(name, shapes, sparsity)
        contenders[kernels, "backward"] = backward  # so that the hooks meet dense gradients each time
        contenders |= {(kernels, form): with_kernels(kernels, function) for form, function in functions.items()}
    with mock.patch.dict(os.environ):
        seconds = medians(contenders, rounds)
    fastest = min(seconds["default"], seconds.get("fused", torch.inf))
    for kernels in kinds:
        ratios = [seconds["default"], *(seconds[kernels, form] for form in FORMS)]
        row(f"{name}, {kernels}", ms(fastest), *(times(ratio / fastest) for ratio in ratios))


def first_steps():
    """Run in a fresh process: the first step of our AdamW, of a further rule, and around torch's optimizer."""
    make("AdamW", [(8, 8)], torch.optim)[1].step()  # torch's own first step imports a lot
    for name, library in (("AdamW", stateful), ("SGD", stateful), ("AdamW", torch.optim)):
        _, optimizer = make(name, [(64, 64)], library, 0.9)
        begin = time.perf_counter()
        optimizer.step()
        print(f"{time.perf_counter() - begin:.2f}")


def show_first_steps():
    head("First step, seconds", "Our AdamW", "Then our SGD", "Then wrapped")
    command = [sys.executable, "-c", "from tests.benchmarks.step import first_steps; first_steps()"]
    with tempfile.TemporaryDirectory() as cache:
        for title in ("Empty cache", "Kernels on disk"):
            output = subprocess.check_output(command, env={**os.environ, "NUMBA_CACHE_DIR": cache}, text=True)
            row(title, *output.split())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("optimizers", nargs="*", default=list(OPTIONS))
    parser.add_argument("--threads", nargs="*", type=int, default=[1, 2])
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--kernels", nargs="*", default=["compiled", "portable"] if uses_compiled() else ["portable"])
    parser.add_argument("--sparsity", type=float, default=0.9)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--first-steps", action="store_true", help="time only the first steps, which compile")
    arguments = parser.parse_args()
    if arguments.first_steps:
        start()
        show_first_steps()
    for threads in () if arguments.first_steps else arguments.threads:
        start(threads)
        for title, shapes in map(MODELS.get, arguments.models):
            head(title, "Fastest dense, ms", "torch's default", *FORMS)
            for name in arguments.optimizers:
                compare(name, shapes, arguments.sparsity, arguments.kernels, arguments.rounds)
