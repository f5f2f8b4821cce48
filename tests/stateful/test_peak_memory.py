"""What pruning and a mask update take beyond what is held, against the dense weight. The benchmark has larger ones."""

import pytest

from tests.benchmarks.memory import peak_ratios

WIDTH = 2500


@pytest.mark.parametrize("distribution", ["uniform", "global"])
def test_a_masked_weight_never_has_all_its_scores(distribution):
    pruning, update = peak_ratios(WIDTH, {"algorithm": "rigl", "distribution": distribution})
    assert pruning <= 1.5 and update <= 1.0
