"""Run a function on several ranks."""

import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

from tests.forks import fork

TIMEOUT = 180


def join_group():
    """Start this rank's process group: gloo on the loopback interface, met through a file."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = dist.FileStore(os.environ["TEST_STORE"], size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=TIMEOUT))


def rank():
    return int(os.environ["RANK"])


def _set_gloo_workers(count):
    """Every group that this process starts gets ``count`` worker threads, and stays on the loopback interface.

    In torch 2.13 each worker stores the name of its last collective in one string, without a lock
    (``lastCompletedWorkName`` in ``ProcessGroupGloo::runLoop``). Two that do so at once corrupt the heap.
    ``init_process_group`` passes no options to gloo, so the constructor is replaced.
    """
    gloo, construct = dist.ProcessGroupGloo, dist.ProcessGroupGloo.__init__

    def with_workers(self, store, rank, size, timeout, enable_reconfigure=False):  # torch 2.14 passes the last
        assert not enable_reconfigure
        options = gloo._Options()
        options._devices = [gloo.create_device(interface=os.environ["GLOO_SOCKET_IFNAME"])]
        options._threads, options._timeout = count, timeout
        construct(self, store, rank, size, options)

    gloo.__init__ = with_workers


def _work(function, args, number, size, folder, joined, workers):
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(number)))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)))
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1", TEST_STORE=str(folder / "store"))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    try:
        _set_gloo_workers(workers)
        if joined:
            join_group()
        torch.save(function(*args), folder / f"{number}.pt")
        if dist.is_initialized():
            dist.barrier()
    except BaseException:
        (folder / f"{number}.txt").write_text(f"Rank {number}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


class RanksFailed(AssertionError):
    def __init__(self, exit_codes, tracebacks):
        super().__init__(f"The ranks ended with {exit_codes}.\n{tracebacks}")
        self.exit_codes = exit_codes


def on_ranks(size, function, *args, joined=True, workers=1):
    """Return ``function(*args)`` of each rank. Without ``joined``, the function calls :func:`join_group` itself.

    Gloo needs two ``workers`` only where a collective's callback waits for another collective. That is safe without
    the all-gathers of ``DTensor``: the name of a plain all-reduce is too short to be stored on the heap.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = []
        try:
            ranks.extend(fork(_work, function, args, number, size, folder, joined, workers) for number in range(size))
            deadline = time.monotonic() + TIMEOUT
            while running := [process.sentinel for process in ranks if process.exitcode is None]:
                if any(process.exitcode for process in ranks):
                    deadline = min(deadline, time.monotonic() + 5)
                if not wait(running, max(deadline - time.monotonic(), 0)):
                    break
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
                    process.join()
        if any(codes := [process.exitcode for process in ranks]):
            raise RanksFailed(codes, "\n".join(path.read_text() for path in sorted(folder.glob("*.txt"))))
        return [torch.load(folder / f"{number}.pt", weights_only=False) for number in range(size)]
