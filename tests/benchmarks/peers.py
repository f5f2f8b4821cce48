"""What sparse layers are timed against. SparseLab joins in once installed: pip install --no-deps sparselab==0.2.2"""

import importlib.util
import os
from unittest import mock

from torch import nn

HAS_SPARSELAB = importlib.util.find_spec("sparselab") is not None
_KEPT_ALIVE = []  # SparseLab caches transposes by id(), and would take a new layer for one that has gone


class OneDnnLinear(nn.Linear):
    """``nn.Linear`` runs on MKL, which on some processors has half the speed of oneDNN."""

    def forward(self, x):
        return super().forward(x.to_mkldnn()).to_dense()


def sparselab_linear(inputs, outputs, sparsity):
    import sparselab

    _KEPT_ALIVE.append(sparselab.SparseLinear(inputs, outputs, sparsity=sparsity))
    return _KEPT_ALIVE[-1]


def portable(function):
    """``function``, without the compiled kernels."""
    return mock.patch.dict(os.environ, REGROW_KERNELS="portable")(function)
