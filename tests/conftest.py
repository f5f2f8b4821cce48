import gc
import signal

import pytest
import torch

torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores Ctrl-C in its background jobs


@pytest.fixture(autouse=True, scope="module")
def without_old_objects_in_garbage_collection():
    """Each full collection would otherwise walk the million objects of torch and Transformers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
