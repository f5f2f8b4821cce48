"""How every benchmark measures and prints."""

import platform
import statistics
import time
from functools import partial
from pathlib import Path

import torch


def medians(contenders, rounds=9):
    """The median seconds of each function, timed in turn so that all meet the same machine. One round warms up."""
    times = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, function in contenders.items():
            start = time.perf_counter()
            function()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def start(threads=1):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.processor()
    print(f"{processor}, torch {torch.__version__}, {threads} thread{'s' * (threads > 1)}")


def head(*columns):
    print()
    row(*columns)
    print("|" + "---|" * len(columns))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def ms(seconds):
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def times(ratio):
    return f"{ratio:.2f}×" if ratio < 3 else f"{ratio:.1f}×"


def on_threads(contenders, counts=(1, 2)):
    """Each contender once for each number of threads, under the key ``(threads, name)``."""

    def run(threads, function):
        torch.set_num_threads(threads)
        function()

    return {(count, name): partial(run, count, one) for count in counts for name, one in contenders.items()}


def fastest(seconds, threads, prefix):
    """The least time among the contenders whose name starts with ``prefix``, or ``None``."""
    return min(
        (time for (count, name), time in seconds.items() if count == threads and name.startswith(prefix)), default=None
    )
