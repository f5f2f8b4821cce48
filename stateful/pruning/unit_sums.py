"""Add up what ranking units, and refitting the layers that read them, need to know of the batches."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...pure.compression.readers import as_matrices, by_matrix, weighted_products, with_ones
from ...pure.compression.refit import refit_samples
from ..model.info import ParameterInfo
from ..model.products import Product
from .importance import Importance
from .sums import GuidedSums, Sums
from .tensor_file import TensorFile
from .uses import Use

_SAMPLES_AT_ONCE = 2048
_Add: TypeAlias = Callable[[str, Product, Tensor], None]


class _Multiplier:
    """Gives ``add`` the weighted products of samples. It collects those of short batches, since the sums are large."""

    def __init__(self, add: _Add) -> None:
        self._add = add
        self._waiting: dict[tuple[str, int], tuple[Product, int, list[Tensor], list[Tensor]]] = {}

    def take(self, name: str, product: Product, samples: Tensor, weights: Tensor, columns: int) -> None:
        key = name, product.part
        _, _, all_samples, all_weights = self._waiting.setdefault(key, (product, columns, [], []))
        all_samples.append(samples)
        all_weights.append(weights)
        if sum(map(len, all_weights)) >= _SAMPLES_AT_ONCE:
            self._multiply(key)

    def finish(self) -> None:
        for key in list(self._waiting):
            self._multiply(key)

    def _multiply(self, key: tuple[str, int]) -> None:
        product, columns, samples, weights = self._waiting.pop(key)
        self._add(key[0], product, weighted_products(torch.cat(samples, 1), torch.cat(weights), columns))


class RankingSums(Sums):
    """The products of a layer's inputs with ones, and those of its gradients if they are known."""

    def __init__(self, info: ParameterInfo, finish: Callable[[Any], None], importance: Importance) -> None:
        super().__init__(info, finish)
        self._importance = importance
        self._multiplier = _Multiplier(self._add)

    def see(self, use: Use) -> None:
        product, pieces = use.product, self._importance.weights_for(use, use.outputs())
        for rows in use.inputs():
            weights, pieces = pieces.tensor_split([len(rows)])
            if len(rows):
                samples = with_ones(by_matrix(rows, product.groups))
                self._multiplier.take("inputs", product, samples, weights, samples.shape[2])
        gradients = self._importance.covariances.pop((self.info, product.part), None)
        if gradients is not None and gradients.isfinite().all():
            self._add("gradients", product, gradients)

    def end_block(self) -> None:
        self._multiplier.finish()
        super().end_block()

    def _result(self) -> Any:
        return {name: total.flatten(0, 1) for name, total in self.totals.items()}


class RefitSums(GuidedSums):
    """The products that refitting a layer on its kept ``columns`` takes: of the fitted and the held-out samples."""

    def __init__(
        self,
        info: ParameterInfo,
        finish: Callable[[Any], None],
        importance: Importance,
        file: TensorFile,
        columns: Tensor,
    ) -> None:
        super().__init__(info, finish, importance, file)
        self._columns = columns
        self._multiplier = _Multiplier(self._add)

    def end_block(self) -> None:
        self._multiplier.finish()
        super().end_block()

    def _add_samples(self, product: Product, rows: Tensor, errors: Tensor, weights: Tensor, is_held_out: bool) -> None:
        own = slice(product.part * product.groups, (product.part + 1) * product.groups)
        matrices, _ = as_matrices(self.info.param.detach(), self.info.axes)
        rows, errors = by_matrix(rows, product.groups), by_matrix(errors, product.groups)
        samples = refit_samples(matrices[own], self._columns[own], rows, errors)
        name = "held_out" if is_held_out else "fitted"
        self._multiplier.take(name, product, samples, weights, self._columns.shape[1] + 1)

    def _result(self) -> Any:
        if "fitted" not in self.totals:
            return None
        fitted = self.totals["fitted"]
        return fitted.flatten(0, 1), self.totals.get("held_out", torch.zeros_like(fitted)).flatten(0, 1)
