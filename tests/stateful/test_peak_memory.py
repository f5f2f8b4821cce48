"""What pruning and a mask update take beyond what is held, against the dense weight. The benchmark has larger ones."""

import pytest
import torch
from torch import nn

from tests.benchmarks.memory import peak_ratios, unit_peak_ratios

WIDTH = 2500


@pytest.mark.parametrize("distribution", ["uniform", "global"])
def test_a_masked_weight_never_has_all_its_scores(distribution):
    pruning, update = peak_ratios(WIDTH, {"algorithm": "rigl", "distribution": distribution})
    assert pruning <= 1.5 and update <= 1.0


def test_units_make_no_float32_copy_of_a_16_bit_model():
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(16)]).bfloat16()
    assert max(unit_peak_ratios(model, torch.randn(1, 64).bfloat16()).values()) < 1.5
