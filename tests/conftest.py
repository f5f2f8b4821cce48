import gc
import signal

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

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


@pytest.fixture
def time_by_work(monkeypatch):
    """``compress`` measures a made-up time: a model's products, and a little more for each of its modules."""

    def seconds(model, batch):
        with FlopCounterMode(display=False) as counter:
            batch.evaluate(model)
        return 1e-9 * (counter.get_total_flops() + 100 * len(list(model.modules())))

    def seconds_of(model, small, batch):
        return seconds(model, batch), seconds(small, batch)

    monkeypatch.setattr("regrow.stateful.pruning.timing.seconds_of", seconds_of)
