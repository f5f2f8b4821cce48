"""Numbers recorded from cerebras-pytorch 2.10.0. They are not ours to ship, so these tests skip without them."""

import json
import os
from pathlib import Path

import pytest
import torch

from regrow import pure, stateful
from regrow.stateful import schedules

FOLDER = Path(os.environ.get("REGROW_REFERENCE", Path(__file__).parents[2] / "shared" / "reference"))


def cases(name):
    path = FOLDER / f"{name}.jsonl"
    lines = path.read_text().splitlines() if path.exists() else []
    return pytest.mark.parametrize("case", [json.loads(line) for line in lines])


def tensor(values, case):
    return torch.tensor(values, dtype=torch.float32).reshape(case["shape"])


def mask(text, case):
    return torch.tensor([digit == "1" for digit in text]).reshape(case["shape"])


def close(actual, expected, atol=2e-6):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=1e-5, atol=atol)


@cases("masks")
def test_masks(case):
    arguments = {key: case[key] for key in ("sparsity", "drop_fraction", "mask_nonzero") if key in case}
    if "mask" in case:
        arguments["mask"] = mask(case["mask"], case)
    if shaper := dict(case["score_shaper"] or {}):
        arguments["score_shaper"] = getattr(pure, shaper.pop("class"))(**shaper)
    result = getattr(pure, case["fn"])(tensor(case["score"], case), **arguments)
    if "kept" in case:
        result, kept = result
        assert (kept == case["kept"]).all()
    assert torch.equal(result, mask(case["expected"], case))


@cases("schedules")
def test_schedules(case):
    if case["kind"] == "update":
        update = stateful.make_update_schedule(case["config"])
        assert (type(update).__name__, update.start, update.stop) == (case["class"], case["start"], case["stop"])
        assert [step for step in range(case["num_steps"]) if update(step)] == case["expected"]
        return
    schedule = getattr(schedules, case["class"])(**case.get("args") or {"fn": case["table"].__getitem__})
    if case["kind"] == "value":
        close(torch.stack([schedule(step) for step in case["steps"]]), case["expected"])
    else:
        for step, (value, update, index) in enumerate(
            zip(case["expected"], case["updates"], case["index"], strict=True)
        ):
            close(schedule(step), value)
            schedule.update(update)
            assert schedule.state_dict()["index"] == index
    expected = case["min_max_end"]
    assert schedule.get_min_max_end(case["begin"], case["end"]) == (expected and pytest.approx(expected, 1e-5, 2e-6))


@cases("adagrad")
def test_adagrad(case):
    param = torch.nn.Parameter(tensor(case["param"], case))
    optimizer = stateful.Adagrad([param], **case["args"])
    for grad, weights, sums in zip(case["grads"], case["params"], case["sums"], strict=True):
        param.grad = tensor(grad, case)
        optimizer.step()
        close(param.detach(), tensor(weights, case))
        close(optimizer.state[param]["sum"], tensor(sums, case), atol=0)
    assert optimizer.state[param]["step"] == case["step"]


@cases("trajectories")
@pytest.mark.parametrize("library", [stateful, torch.optim])
def test_trajectories(case, library):
    param = torch.nn.Parameter(tensor(case["weight"], case))
    arguments = {**case["optimizer_args"], **({"eps": 1e-6} if case["optimizer"] == "Adagrad" else {})}
    optimizer = stateful.SparsityWrapperOptimizer(
        getattr(library, case["optimizer"])([param], **arguments),
        getattr(stateful, case["algorithm"])([param], **case["args"]),
    )
    assert torch.equal(optimizer.masks()["0"], mask(case["initial_mask"], case))
    for grad, kept, weights in zip(case["grads"], case["masks"], case["weights"], strict=True):
        param.grad = tensor(grad, case)
        optimizer.step()
        assert torch.equal(optimizer.masks()["0"], mask(kept, case))
        close(param.detach(), tensor(weights, case))
