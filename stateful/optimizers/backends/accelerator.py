"""Replay a recorded rule on long lists of tensors, so that an accelerator gets few launches and is never waited for."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ....pure.torch_private import foreach
from ...inplace.tensors import bits, local, tiles
from ..kept import pack, unpack
from .jobs import Bucket, Job, TorchBackend
from .recording import GRAD, PARAM, Program

Operands: TypeAlias = Sequence[Tensor]

_LIST_ENTRIES = 1 << 25  # of the parameters that are stepped at once; it bounds the memory of the intermediates


class AcceleratorBackend(TorchBackend):
    """Takes every recorded rule whose parameters are not on the CPU."""

    def supports(self, bucket: Bucket) -> bool:
        return not bucket.jobs.params[0].is_cpu and bucket.program is not None

    def run(self, bucket: Bucket) -> None:
        program = bucket.program
        assert program is not None
        dense: list[Operands] = []
        masked: list[Operands] = []
        jobs = bucket.jobs.each()
        for job in jobs:
            row = list(map(local, (job.param.detach(), job.grad, *(job.state[name] for name in bucket.moments))))
            if job.mask is None:
                dense += tiles(row, _LIST_ENTRIES)
            elif job.packed_at is None:
                masked += tiles([*row, local(job.mask)], _LIST_ENTRIES)
        for columns in _in_lists(dense):
            program.run(columns)
        for *columns, masks in _in_lists(masked):
            program.run(columns)
            _mask_lists([columns[PARAM], *columns[GRAD + 1 :]], masks)
        _step_packed(program, [job for job in jobs if job.packed_at is not None], bucket.moments)
        bucket.store_scalars()


def _in_lists(rows: list[Operands]) -> Iterator[list[list[Tensor]]]:
    """Take rows of about ``_LIST_ENTRIES`` entries at a time, as a list of parameters, one of gradients, and so on."""
    taken: list[Operands] = []
    entries = 0
    for number, row in enumerate(rows, 1):
        if size := row[PARAM].numel():
            taken.append(row)
            entries += size
        if taken and (entries >= _LIST_ENTRIES or number == len(rows)):
            yield list(map(list, zip(*taken, strict=True)))
            taken = []
            entries = 0


def _mask_lists(lists: list[list[Tensor]], masks: list[Tensor]) -> None:
    """Zero the pruned entries. The masks are converted first, since only lists of one dtype take one launch."""
    integers = [list(map(bits, tensors)) for tensors in lists]
    factors = list(map(torch.empty_like, integers[0]))
    foreach("copy_")(factors, [mask.view(torch.uint8) for mask in masks])
    for tensors in integers:
        foreach("mul_")(tensors, factors)


def _step_packed(program: Program, jobs: list[Job], moments: Sequence[str]) -> None:
    kept = [pack(job.param.detach(), job.packed_at) for job in jobs]
    rows: list[Operands] = [
        [values, pack(job.grad, job.packed_at), *(job.state[name] for name in moments)]
        for job, values in zip(jobs, kept, strict=True)
    ]
    for columns in _in_lists(rows):
        program.run(columns)
    for job, values in zip(jobs, kept, strict=True):
        job.param.copy_(unpack(values, job.packed_at, job.param.shape))
