import os

import pytest


@pytest.fixture
def fresh_accelerate():
    """Accelerate keeps its settings for the whole process, some of them in the environment."""
    from accelerate.state import AcceleratorState, GradientState

    environment = dict(os.environ)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.clear()
    os.environ.update(environment)
