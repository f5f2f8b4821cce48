"""Any mix of steps, saves and loads holds the invariant and the pattern, and ends as the unbroken run does."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from property_tests.strategies import ALGORITHMS, OPTIMIZERS, OURS, PATTERNS, configs, rounded, seeds
from regrow.stateful import sparsify
from tests.helpers import assert_invariant, assert_same, counts, mlp, snapshot, train

OPTIONS = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.5, "centered": True}, "LBFGS": {"max_iter": 2}}


def assert_pattern(mask, pattern):
    rows, columns = mask.shape
    if pattern == "2:4":
        assert len(mask.reshape(-1, 4).sum(1).unique()) == 1
    elif pattern == "blocks":
        assert set(mask.reshape(rows // 2, 2, columns // 4, 4).sum((1, 3)).flatten().tolist()) <= {0, 8}
    elif pattern == "channels":
        assert set(mask.sum(1).tolist()) <= {0, columns}
    elif pattern == "fan-in":
        assert len(mask.sum(1).unique()) == 1
    elif pattern == "input groups":
        assert mask[:, : columns // 2].sum() == mask[:, columns // 2 :].sum()


class Run:
    def __init__(self, name, pattern, config):
        self.name, self.pattern, self.config = name, pattern, config
        self.step = 0
        self.start(seed=0)

    def start(self, seed, **changes):
        changes["seed"] = self.config["seed"] + seed
        self.model = mlp(seed)
        params = [param for param in self.model.parameters() if param.dim() == 2 or self.name != "torch.Muon"]
        inner = OPTIMIZERS[self.name](params, lr=0.02, **OPTIONS.get(self.name.removeprefix("torch."), {}))
        self.optimizer = sparsify(self.model, inner, {**self.config, **changes})

    def train(self, steps):
        for _ in range(steps):
            before, updates = counts(self.optimizer), self.optimizer.sparsity_optimizer.updates
            train(self.model, self.optimizer, self.step + 1, self.step)
            self.step += 1
            self.check()
            assert counts(self.optimizer) == before or self.optimizer.sparsity_optimizer.updates > updates

    def save(self):
        return self.step, snapshot(self.model, self.optimizer)

    def load(self, saved):
        self.step = saved[0]
        self.optimizer.load_state_dict(saved[1]["optimizer"])
        self.model.load_state_dict(saved[1]["model"])

    def check(self):
        assert_invariant(self.model, self.optimizer)
        masks, report = self.optimizer.masks(), self.optimizer.report()
        for mask in masks.values():
            assert_pattern(mask, self.pattern)
        if self.pattern == "2:4" and (self.config["algorithm"] != "gmp" or self.step >= 6):
            assert all((mask.reshape(-1, 4).sum(1) == 2).all() for mask in masks.values())
        if self.pattern == "unstructured":
            for row in report.layers if self.config["distribution"] != "global" else [report.selected]:
                assert row.kept == row.size - rounded(row.target, row.size)

    def assert_unbroken(self):
        unbroken = Run(self.name, self.pattern, self.config)
        train(unbroken.model, unbroken.optimizer, self.step)
        assert_same(self.save()[1], unbroken.save()[1])


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
@settings(max_examples=settings().max_examples // 30)
@given(data=st.data())
def test_every_combination_resumes_bit_for_bit(algorithm, pattern, name, data):
    run = Run(name, pattern, data.draw(configs(algorithm, pattern)))
    run.train(2)
    saved = run.save()
    run.start(seed=1)
    run.load(saved)
    run.train(4)
    run.assert_unbroken()


class StepsSavesAndLoads(RuleBasedStateMachine):
    @initialize(
        data=st.data(),
        algorithm=st.sampled_from(list(ALGORITHMS)),
        pattern=st.sampled_from(list(PATTERNS)),
        name=st.sampled_from(OURS) | st.sampled_from(list(OPTIMIZERS)),
    )
    def start(self, data, algorithm, pattern, name):
        self.run, self.saves = Run(name, pattern, data.draw(configs(algorithm, pattern))), []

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

    @rule(seed=seeds, packed=st.booleans())
    def resume_elsewhere(self, seed, packed):
        saved = self.run.save()
        self.run.start(seed, packed=packed and self.run.name in set(OURS) - {"Lamb"})
        self.run.load(saved)

    @precondition(lambda self: self.run.name != "torch.LBFGS")  # torch cannot copy it
    @rule()
    def go_on_in_a_copy(self):
        self.run = copy.deepcopy(self.run)

    @invariant()
    def holds(self):
        self.run.check()

    def teardown(self):
        if hasattr(self, "run"):
            self.run.assert_unbroken()


TestStepsSavesAndLoads = StepsSavesAndLoads.TestCase
TestStepsSavesAndLoads.settings = settings(stateful_step_count=12)
