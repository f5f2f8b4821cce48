"""Any rule, run in place by ``RuleOptimizer``, gives what calling it does."""

import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st
from torch import nn

from property_tests.strategies import seeds
from property_tests.thresholds import thresholds, using
from regrow import pure
from regrow.stateful import RuleOptimizer, sparsify

# Each takes three earlier values and a number.
IN_PLACE = [
    lambda a, b, c, k: a + b,
    lambda a, b, c, k: a + k,
    lambda a, b, c, k: torch.add(a, b, alpha=k),
    lambda a, b, c, k: a - b,
    lambda a, b, c, k: a * k,
    lambda a, b, c, k: a * b.sign(),
    lambda a, b, c, k: a / (b.abs() + 1),
    lambda a, b, c, k: torch.lerp(a, b, k),
    lambda a, b, c, k: torch.addcmul(a, b, c.sign(), value=k),
    lambda a, b, c, k: torch.addcdiv(a, b, c.abs() + 1, value=k),
    lambda a, b, c, k: torch.maximum(a, b),
    lambda a, b, c, k: torch.neg(a),
    lambda a, b, c, k: (a.abs() + 1).rsqrt(),
    lambda a, b, c, k: a.clamp(-k, k),
    lambda a, b, c, k: k - a,
    lambda a, b, c, k: k / (a**2 + 1),
    lambda a, b, c, k: a,
]
POINTWISE = [
    lambda a, b, c, k: a.tanh(),
    lambda a, b, c, k: a.clamp(None, k),
    lambda a, b, c, k: torch.where(a > 0, b, c),
    lambda a, b, c, k: torch.add(a, other=b),
    lambda a, b, c, k: torch.full_like(a, k),
]
ACROSS_ENTRIES = [
    lambda a, b, c, k: a / (1 + b.norm()),
    lambda a, b, c, k: a - b.mean(),
    lambda a, b, c, k: a * (k / b.shape[-1]),
    lambda a, b, c, k: a * min(1, k / (1e-3 + float(b.abs().max()))),
    lambda a, b, c, k: a.flip(0),
]
MOMENTS = ("first", "second")


@st.composite
def rules(draw):
    """A few operations on the weight, the gradient, two moments and a counter. Any value may become any result."""
    choices = IN_PLACE + draw(st.sampled_from([[], [], POINTWISE, ACROSS_ENTRIES * 2]))
    operations = [
        (draw(st.sampled_from(choices)), draw(st.tuples(*[st.integers(0, 3 + made)] * 3)), draw(st.floats(0.1, 0.9)))
        for made in range(draw(st.integers(1, 6)))
    ]
    results = draw(st.tuples(*[st.integers(0, 3 + len(operations)).map(lambda back: -1 - back)] * 3))
    note(f"lines {[(operation.__code__.co_firstlineno, *rest) for operation, *rest in operations]} give {results}")

    def init(param):
        return {"step": torch.zeros(()), "first": torch.zeros_like(param), "second": torch.ones_like(param)}

    def update(param, grad, state):
        values, step = [param, grad, state["first"], state["second"]], state["step"] + 1
        for operation, operands, number in operations:
            values.append(operation(*(values[operand] for operand in operands), number / step.item()))
        param, *moments = (values[result] for result in results)
        return param, {"step": step, **dict(zip(MOMENTS, moments, strict=True))}

    return pure.Rule(init, update, MOMENTS)


@settings(max_examples=settings().max_examples * 4)
@given(rules(), st.sampled_from([None, 0.3, 0.9]), st.booleans(), thresholds, seeds)
def test_in_place_is_a_direct_call(rule, sparsity, packed, drawn_thresholds, seed):
    torch.manual_seed(seed)
    shapes = [(3, 4), (5, 2), (20, 30), (4, 3, 2, 2), (7,)]
    model = nn.ParameterList(map(torch.randn, shapes)).to(torch.float64, memory_format=torch.channels_last)
    with using(drawn_thresholds):
        optimizer = RuleOptimizer(model.parameters(), rule)
        masks = {}
        if sparsity is not None:
            optimizer = sparsify(model, optimizer, {"sparsity": sparsity, "packed": packed})
            masks = optimizer.masks()
        for step in range(3):
            states, expected = optimizer.state_dict()["state"], []
            for index, param in enumerate(model):
                param.grad = None if (step, index) == (0, 1) else torch.randn_like(param)
                expected.append(called(rule, param, states[index], masks.get(str(index), True)))
            optimizer.step()
            states = optimizer.state_dict()["state"]
            torch.testing.assert_close(
                [(param, states[index], param.grad) for index, param in enumerate(model)], expected
            )


def called(rule, param, state, mask):
    """The weight, the state and the gradient after a step."""
    weight, state = param.detach().clone(), {key: value.clone() for key, value in state.items()}
    if param.grad is None:
        return weight, state, None
    weight, state = rule.update(weight, param.grad * mask, state)
    return weight * mask, {**state, **{key: state[key] * mask for key in MOMENTS}}, param.grad.clone()
