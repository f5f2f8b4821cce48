"""How every benchmark measures and prints."""

import platform
import statistics
import time
from functools import partial
from pathlib import Path

import torch


def medians(contenders, rounds=9, warm=False):
    """The median seconds of each function, timed in turn so that all meet the same machine. One round warms up.

    With ``warm``, each is called once more just before, so that it finds the caches and its threads as it left them.
    """
    times = [once(contenders, warm) for _ in range(rounds + 1)]
    return {name: statistics.median(one[name] for one in times[1:]) for name in contenders}


def once(contenders, warm=False):
    """The seconds of one call of each function."""
    seconds = {}
    for name, function in contenders.items():
        if warm:
            function()
        start = time.perf_counter()
        function()
        seconds[name] = time.perf_counter() - start
    return seconds


def start(threads=1):
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    processor = names[0].partition(": ")[2] if names else platform.processor()
    print(f"{processor}, torch {torch.__version__}, {threads} thread{'s' * (threads > 1)}")


def onnx_session(path, threads):
    """Its idle threads spin only during a run, so that they take no core from the next contender."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options)


def onnx_int8_options():
    """On x86 without VNNI, ONNX Runtime's sums saturate and its results are wrong, unless weights have only 7 bits."""
    present = torch.cpu.get_capabilities()
    return {"reduce_range": bool(present.get("avx2")) and not (present["avx512_vnni"] or present["avx_vnni"])}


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
