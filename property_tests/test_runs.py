"""Any mix of steps, saves, loads and accidents holds the invariant and the pattern, and ends as if unbroken."""

import contextlib
import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from property_tests.networks import loss_at, setups, storages, train
from property_tests.oracle import is_dense
from property_tests.strategies import (
    ALGORITHMS,
    LATENT,
    OPTIMIZERS,
    OURS,
    PATTERNS,
    combinations,
    rounded,
    seeds,
)
from property_tests.thresholds import thresholds, using
from regrow import pure
from tests.helpers import assert_same, counts, snapshot
from tests.interrupts import interrupted

NOT_MOMENTS = ("step", "step_size", "row_var", "col_var")


def assert_pattern(mask, pattern):
    mask = mask.reshape(*mask.shape[:2], -1)
    outputs, inputs, kernel = mask.shape
    if pattern == pure.NOfM(2, 4):
        assert len(mask.transpose(1, 2).reshape(-1, 4).sum(1).unique()) == 1
    elif pattern == pure.Blocks(2, 4):
        assert set(mask.reshape(outputs // 2, 2, inputs // 4, -1).sum((1, 3)).flatten().tolist()) <= {0, 8 * kernel}
    elif pattern == pure.Channels():
        assert set(mask.sum((1, 2)).tolist()) <= {0, inputs * kernel}
    elif pattern == pure.OutputGroups():
        assert len(mask.sum((1, 2)).unique()) == 1
    elif pattern == pure.InputGroups(2):
        assert mask[:, : inputs // 2].sum() == mask[:, inputs // 2 :].sum()


class Run:
    def __init__(self, setup):
        self.setup, self.step = setup, 0
        self.start(seed=0)

    def start(self, seed, packed=None):
        self.model, self.optimizer = self.setup.start(seed, packed)
        self.has_stepped = False

    def train(self, steps, after_backward=None):
        for _ in range(steps):
            before, updates = counts(self.optimizer), self.updates
            train(self.model, self.optimizer, self.step + 1, self.step, after_backward)
            self.step, self.has_stepped = self.step + 1, True
            self.check()
            assert counts(self.optimizer) == before or self.updates > updates

    @property
    def updates(self):
        return self.optimizer.sparsity_optimizer.updates

    def save(self):
        return self.step, snapshot(self.model, self.optimizer)

    def load(self, saved):
        self.step, self.has_stepped = saved[0], False
        self.optimizer.load_state_dict(saved[1]["optimizer"])
        self.model.load_state_dict(saved[1]["model"])

    def masked_tensors(self):
        """Each live weight and moment that has pruned entries, with its mask."""
        params, masks = dict(self.model.named_parameters()), self.optimizer.masks()
        groups = zip(self.setup.entries, self.optimizer.sparsity_optimizer.param_groups, strict=True)
        latent = {param for config, group in groups if config["algorithm"] in LATENT for param in group["params"]}
        for name in sorted(masks.keys() & params.keys()):
            yield params[name], masks[name]
            for key, value in (
                self.optimizer.optimizer.state.get(params[name], {}).items() if params[name] not in latent else ()
            ):
                if key not in NOT_MOMENTS and torch.is_tensor(value) and value.shape == masks[name].shape:
                    yield value, masks[name]

    def check(self):
        assert not any(tensor[~mask].any() for tensor, mask in self.masked_tensors())
        masks, report = self.optimizer.masks(), self.optimizer.report()
        names = list(masks)
        for config, group in zip(self.setup.entries, self.optimizer.sparsity_optimizer.param_groups, strict=True):
            rows = [report[names.pop(0)] for _ in group["params"]]
            for row in rows:
                assert_pattern(masks[row.name], config["pattern"])
            if is_dense(config, self.step):
                assert all(row.sparsity == 0 for row in rows)
            elif config["pattern"] == pure.NOfM(2, 4) and (config["sparsity"] == 0.5 or self.step >= 6):
                assert all(row.sparsity == 0.5 for row in rows)
            if config["pattern"] == pure.Unstructured() and config["distribution"] != "global":
                assert all(row.kept == row.size - rounded(row.target, row.size) for row in rows)
            elif config["pattern"] == pure.Unstructured() and not self.setup.frozen and not self.has_sparse_layers:
                size = sum(row.size for row in rows)
                assert sum(row.kept for row in rows) == size - rounded(rows[0].target, size)

    @property
    def has_sparse_layers(self):
        return any(name.endswith("values") for name, _ in self.model.named_parameters())

    def assert_unbroken(self):
        unbroken = Run(self.setup)
        train(unbroken.model, unbroken.optimizer, self.step)
        assert_same(self.save()[1], unbroken.save()[1])


def can_resume_elsewhere(setup):
    """Under a global budget or LAMP, another seed gives a sparse layer another count of weights."""
    budgets = [entry.get("distribution") for entry in setup.entries]
    return setup.storage != "sparse layers" or not ("global" in budgets or "lamp" in budgets)


# One in as many as there are patterns: any two of an algorithm, an optimizer and a pattern still meet.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "name", "pattern"), combinations(ALGORITHMS, OPTIMIZERS, PATTERNS, one_in=len(PATTERNS))
)
@settings(max_examples=settings().max_examples // 24)
@given(data=st.data(), drawn_thresholds=thresholds)
def test_every_combination_resumes_bit_for_bit(algorithm, pattern, name, data, drawn_thresholds):
    with using(drawn_thresholds):
        run = Run(data.draw(setups(name, algorithm, st.just(pattern))))
        run.train(2)
        saved = run.save()
        run.start(seed=int(can_resume_elsewhere(run.setup)))
        run.load(saved)
        run.train(4)
        run.assert_unbroken()


class Accidents(RuleBasedStateMachine):
    @initialize(data=st.data(), name=st.sampled_from(OURS) | st.sampled_from(list(OPTIMIZERS)), drawn=thresholds)
    def start(self, data, name, drawn):
        self.stack = contextlib.ExitStack()
        self.stack.enter_context(using(drawn))
        self.run, self.saves = Run(data.draw(setups(name))), []

    @rule(steps=st.integers(1, 3))
    def train(self, steps):
        self.run.train(steps)

    @rule()
    def save(self):
        self.saves.append(self.run.save())

    @precondition(lambda self: self.saves)
    @rule(data=st.data())
    def go_back(self, data):
        self.run.load(data.draw(st.sampled_from(self.saves)))

    @precondition(lambda self: can_resume_elsewhere(self.run.setup))
    @rule(seed=seeds, packed=st.booleans())
    def resume_elsewhere(self, seed, packed):
        saved = self.run.save()
        self.run.start(seed, packed and "packed" in storages(self.run.setup.optimizer))
        self.run.load(saved)

    @precondition(lambda self: self.run.setup.optimizer != "torch.LBFGS")  # torch cannot copy it
    @rule(duplicate=st.sampled_from([copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))]))
    def go_on_in_a_copy(self, duplicate):
        self.run = duplicate(self.run)

    @precondition(lambda self: self.run.setup.optimizer != "torch.LBFGS")  # its closure runs inside the step
    @rule(through_data=st.booleans(), value=st.sampled_from([1.0, torch.nan]))
    def write_to_pruned_entries(self, through_data, value):
        """Between backward and the step, so that the run must go on as if nothing had been written."""
        if not self.run.has_stepped:  # a first step would refuse such weights
            self.run.train(1)
        through_data &= self.run.setup.optimizer in OURS  # other optimizers would have read it by the time it is seen

        def write():
            for tensor, mask in self.run.masked_tensors():
                (tensor.data if through_data else tensor.detach()).masked_fill_(~mask, value)

        self.run.train(1, after_backward=write)

    @precondition(lambda self: self.run.setup.optimizer != "torch.LBFGS")
    @rule(factor=st.sampled_from([torch.nan, torch.inf]))
    def step_by_a_gradient_that_is_not_finite(self, factor):
        run = self.run
        saved, masks, updates = run.save(), run.optimizer.masks(), run.updates
        run.optimizer.zero_grad()
        (loss_at(run.step, run.model) * factor).backward()
        seen = [param.grad for group in run.optimizer.sparsity_optimizer.param_groups for param in group["params"]]
        all_are_spoilt = all(grad is None or not grad.isfinite().all() for grad in seen)
        run.optimizer.step()
        run.step += run.updates > updates  # the masks are those of the next step only if they were updated
        run.check()
        if all_are_spoilt:
            assert_same((run.optimizer.masks(), run.updates), (masks, updates))
        run.load(saved)

    @precondition(lambda self: self.run.setup.optimizer != "torch.LBFGS")
    @rule(share=st.floats(0, 1) | st.floats(0.9, 1))
    def interrupt_a_step(self, share):
        run = self.run
        saved, masks, updates = run.save(), run.optimizer.masks(), run.updates

        def step(at=None):
            run.load(saved)
            run.optimizer.zero_grad()
            loss_at(run.step, run.model).backward()
            return interrupted(run.optimizer.step, at)

        places = step()
        finished = run.save()[1]
        step(at=max(int(share * places), 1))
        run.step += run.updates > updates
        run.check()
        if run.updates > updates:
            assert_same(run.save()[1], finished)
        else:
            assert_same(run.optimizer.masks(), masks)
            run.load(run.save())
            train(run.model, run.optimizer, 1)
        run.load(saved)

    @invariant()
    def holds(self):
        self.run.check()

    def teardown(self):
        with getattr(self, "stack", contextlib.nullcontext()):
            if hasattr(self, "run"):
                self.run.assert_unbroken()


TestAccidents = Accidents.TestCase
TestAccidents.settings = settings(max_examples=settings().max_examples * 2, stateful_step_count=10)


@pytest.mark.parametrize("kernels", [None, "portable"])
@settings(max_examples=settings().max_examples // 6)
@given(data=st.data(), drawn=thresholds)
def test_a_write_to_pruned_entries_is_undone_where_only_kept_ones_are_stepped(kernels, data, drawn):
    """The state machine seldom draws this route."""
    with using(drawn | {"REGROW_KERNELS": kernels, "SMALL": 0, "_GATHER_BELOW_DENSITY": 1.0}):
        run = Run(data.draw(setups("Adam", storage="masked")))

        def write():
            for tensor, mask in run.masked_tensors():
                tensor.data.masked_fill_(~mask, 1.0)

        run.train(1)
        run.train(2, after_backward=write)
        run.assert_unbroken()
