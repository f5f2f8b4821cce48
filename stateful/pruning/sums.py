"""Add up what a solver, or a batch norm, needs to know of the batches."""

import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ...pure import GuidedStatistics, input_statistics
from ...pure.one_shot.batch_norm import channel_sums, restored_statistics
from ...pure.one_shot.guidance import error_statistics, errors_to_make_up, held_out_count
from ...pure.one_shot.statistics import topped_up
from ...pure.plan import all_finite
from ..host.replicas import Replicas
from ..model.info import ParameterInfo
from ..model.products import Product
from .importance import Importance
from .tensor_file import Stored, TensorFile
from .uses import Use


class Sums:
    """Named sums over the uses of one weight. These gather nothing, and end by giving ``None`` to ``finish``."""

    is_guided = False  # whether they need the dense model, and the layers before this one in its block pruned

    def __init__(self, info: ParameterInfo, finish: Callable[[Any], None]) -> None:
        self.info = info
        self._finish = finish
        self.totals: dict[str, Tensor] = {}  # each with a first dimension for the weight's parts

    def see_dense(self, use: Use) -> None:
        """Take note of a use in the dense model. All of one block's come before any in the pruned model."""

    def see(self, use: Use) -> None:
        """Add a use in the model as it is pruned so far."""

    def end_block(self) -> None:
        """All batches have shown their uses in this block."""
        check_finite(self.info, *self.totals.values())

    def finish(self, replicas: Replicas, device: torch.device) -> None:
        """Add up the ranks' sums, hand the result on, and free them. A rank may have had no sample."""
        forms = {}
        for of_rank in replicas.gather({name: (total.shape, total.dtype) for name, total in self.totals.items()}):
            forms.update(of_rank)
        for name, (shape, dtype) in forms.items():
            if name not in self.totals:
                self.totals[name] = torch.zeros(shape, dtype=dtype, device=device)
            replicas.sum_(self.totals[name])
        self._finish(self._result() if self.totals else None)
        self.totals = {}

    def _result(self) -> Any:
        return None

    def _add(self, name: str, product: Product, value: Tensor) -> None:
        if name not in self.totals:
            self.totals[name] = value.new_zeros(product.parts, *value.shape)
        self.totals[name][product.part] += value


class InputSums(Sums):
    """``XᵀX``, or its diagonal."""

    def __init__(self, info: ParameterInfo, finish: Callable[[Any], None], diagonal: bool = False) -> None:
        super().__init__(info, finish)
        self._diagonal = diagonal

    def see(self, use: Use) -> None:
        for rows in use.inputs():
            if len(rows):
                self._add("inputs", use.product, input_statistics(rows, use.product.groups, self._diagonal))
                self._count(use.product, rows)

    def _count(self, product: Product, rows: Tensor) -> None:
        if self.info.axes.stack != ():
            self._add("samples", product, rows.new_full((), len(rows), dtype=torch.int64))

    def _result(self) -> Any:
        if "samples" in self.totals:
            return topped_up(self.totals["inputs"], self.totals["samples"])
        return self.totals["inputs"].squeeze(0)


class GuidedSums(InputSums):
    """The :class:`~regrow.pure.GuidedStatistics`. A block's dense outputs wait in ``file``."""

    is_guided = True

    def __init__(
        self, info: ParameterInfo, finish: Callable[[Any], None], importance: Importance, file: TensorFile
    ) -> None:
        super().__init__(info, finish)
        self._importance = importance
        self._file = file
        # All of these concern the present block, and the last three have an entry for each part of the weight.
        self._dense: dict[Hashable, Stored] = {}
        self._dense_sum: dict[int, Tensor] = {}
        self._dense_count: Counter[int] = Counter()
        self._count_so_far: Counter[int] = Counter()

    def see_dense(self, use: Use) -> None:
        outputs, part = use.outputs(), use.product.part
        self._dense[use.key] = self._file.put(outputs)
        total = outputs.sum(0, dtype=torch.promote_types(outputs.dtype, torch.float32))
        self._dense_sum[part] = self._dense_sum.get(part, 0) + total
        self._dense_count[part] += len(outputs)

    def see(self, use: Use) -> None:
        product, outputs = use.product, use.outputs()
        weights, errors = self._importance.weights_for(use, outputs), self._errors(use, outputs)
        dense_count = self._dense_count[product.part]
        first_held_out = dense_count - held_out_count(dense_count) if dense_count else math.inf
        start = 0
        for rows in use.inputs():
            here = slice(start, start + len(rows))
            fitted = int(min(max(first_held_out - self._count_so_far[product.part], 0), len(rows)))
            for part, is_held_out in ((slice(fitted), False), (slice(fitted, None), True)):
                if len(rows[part]):
                    self._add_samples(product, rows[part], errors[here][part], weights[here][part], is_held_out)
            self._count_so_far[product.part] += len(rows)
            start += len(rows)
        squares = self._importance.squares.pop((self.info, product.part), None)
        if squares is not None and not self.info.is_output:  # a class must not lose its weights for being rare here
            self._add("gradients", product, squares.view(product.groups, -1).squeeze(0))

    def end_block(self) -> None:
        check_finite(self.info, *(total for name, total in self.totals.items() if name != "gradients"))
        for of_block in (self._dense, self._dense_sum, self._dense_count, self._count_so_far):
            of_block.clear()

    def _errors(self, use: Use, outputs: Tensor) -> Tensor:
        stored, part = self._dense.get(use.key), use.product.part
        if stored is None or stored.shape != outputs.shape or not len(outputs):
            return torch.zeros_like(outputs)
        return errors_to_make_up(self._file.get(stored), outputs, self._dense_sum[part] / self._dense_count[part])

    def _add_samples(self, product: Product, rows: Tensor, errors: Tensor, weights: Tensor, is_held_out: bool) -> None:
        scale = weights.sqrt()[:, None]
        rows, errors = rows * scale, errors * scale
        self._count(product, rows)
        inputs = input_statistics(rows, product.groups)
        errors = error_statistics(errors, rows, product.groups)
        for name, total in {"inputs": inputs, "errors": errors}.items():
            self._add(name, product, total)
            if is_held_out:
                self._add(f"held_out_{name}", product, total)

    def _result(self) -> Any:
        if "inputs" not in self.totals:
            return None
        inputs, errors = super()._result(), self.totals["errors"].squeeze(0)

        def gathered(name: str, like: Tensor) -> Tensor:
            return self.totals[name].view_as(like) if name in self.totals else torch.zeros_like(like)

        held_out = gathered("held_out_inputs", inputs), gathered("held_out_errors", errors)
        return GuidedStatistics(inputs, errors, *held_out, gathered("gradients", errors[..., 0]))


class NormSums(Sums):
    """The moments of a batch norm's inputs. They end by giving its new running statistics to ``write``."""

    is_guided = True

    def __init__(self, info: ParameterInfo, norm: nn.Module, write: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__(info, self._restore)
        self._norm: Any = norm
        self._write = write

    def see_dense(self, use: Use) -> None:
        self._add_inputs("dense", use)

    def see(self, use: Use) -> None:
        self._add_inputs("pruned", use)

    def _add_inputs(self, name: str, use: Use) -> None:
        for rows in use.inputs():
            if len(rows):
                self._add(name, use.product, channel_sums(rows, self.info.param))

    def _restore(self, _: None) -> None:
        if self.totals.keys() == {"dense", "pruned"}:
            buffers = self._norm.running_mean, self._norm.running_var
            restored = restored_statistics(*buffers, self._norm.eps, self.totals["dense"][0], self.totals["pruned"][0])
            for buffer, values in zip(buffers, restored, strict=True):
                self._write(buffer, values)


def check_finite(info: ParameterInfo, *sums: Tensor) -> None:
    if sums and not all_finite(list(sums)):
        raise ValueError(
            f"The inputs of {info.name!r} are NaN or infinite, or too large to square. Check the calibration batches "
            "and the layers before it; in float16, try bfloat16 or float32."
        )
