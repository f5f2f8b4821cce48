import ast

import pytest

from property_tests.faults import FAULTS, ROOT


@pytest.mark.parametrize("description", FAULTS)
def test_each_deliberate_fault_still_applies(description):
    path, right, wrong, _ = FAULTS[description]
    source = (ROOT / path).read_text()
    assert source.count(right) == 1
    ast.parse(source.replace(right, wrong))
