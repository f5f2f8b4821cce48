"""Record a pure elementwise rule, to run it in place.

Called on whole tensors, a pure rule allocates every intermediate and is many times slower than ``torch.optim``. So
the rule is called once a step on one-entry probes, which records its operations and works out its coefficients. The
record is then replayed on lists of cache-sized tiles, overwriting each operand that is not read again.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ....pure.optimizers.rule import Rule, State
from ....pure.torch_private import foreach

_BINARY = ("add", "sub", "mul", "div", "maximum", "minimum", "clamp_min", "clamp_max")
_REPLAYABLE = {
    name: (foreach(name), foreach(f"{name}_"))
    for name in (*_BINARY, "lerp", "addcmul", "addcdiv", "sqrt", "rsqrt", "reciprocal", "neg", "abs", "sign")
}
# Questions that a probe answers as the whole tensor would, and pointwise operations that torch does not tag as such.
_QUESTIONS = {"same_shape", "dtype", "device", "is_cpu", "requires_grad", "is_floating_point", "is_complex"}
_UNTAGGED = {"to", "float", "double", "detach", "zeros_like", "ones_like", "full_like", "rdiv", "rtruediv", "truediv"}
PARAM, GRAD = 0, 1


def _clamp(x: Tensor, min: float | None = None, max: float | None = None) -> Tensor:
    x = x if min is None else x.clamp_min(min)
    return x if max is None else x.clamp_max(max)


def _power(x: Tensor, exponent: float) -> Tensor | None:
    if exponent == 2:
        return x * x
    return x.sqrt() if exponent == 0.5 else None


# Calls on one tensor and some numbers, written in replayable operations; None where that is not possible. They give the
# same bits, except in half precision.
_REWRITTEN: dict[str, Callable[..., Tensor | None]] = {
    "square": lambda x: x * x,
    "pow": _power,
    "clamp": _clamp,
    "clip": _clamp,
    "__rsub__": lambda x, other: x.neg() + other,
    "__rdiv__": lambda x, other: x.reciprocal() * other,
}


class Operation(NamedTuple):
    """``torch.name(*operands, *constants, **keywords)``, where an operand is the number of an earlier value."""

    name: str
    operands: tuple[int, ...]
    constants: tuple[Any, ...]
    keywords: Mapping[str, Any]


class _NotElementwise(BaseException):
    """The rule does something whose result on a probe or a tile may not be its result on the whole tensor."""


@functools.cache
def _is_pointwise(name: str) -> bool:
    name = name.strip("_")
    overloads = getattr(torch.ops.aten, name, None)
    return name in _UNTAGGED or (
        overloads is not None and any(torch.Tag.pointwise in getattr(overloads, one).tags for one in overloads)
    )


class _Recorder(TorchFunctionMode):
    """Numbers each tensor that comes from a probe, and notes the operation that made it."""

    def __init__(self, probes: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors = list(probes)
        self.numbers = {id(probe): number for number, probe in enumerate(probes)}
        self.operations: list[Operation] = []
        self.replayable = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _QUESTIONS:
            return func(*args, **kwargs)
        operands = tuple(self.numbers[id(arg)] for arg in args if id(arg) in self.numbers)
        constants = args[len(operands) :]
        numbers_only = all(isinstance(constant, int | float) for constant in (*constants, *kwargs.values()))
        alpha_on_number = name in _BINARY and constants and kwargs
        if operands and name in _REPLAYABLE and numbers_only and not alpha_on_number:
            self.operations.append(Operation(name, operands, constants, kwargs))
            return self._numbered(func(*args, **kwargs))
        if len(operands) == 1 and name in _REWRITTEN and numbers_only and args[0].dtype.itemsize >= 4:
            with self:
                if (rewritten := _REWRITTEN[name](*args, **kwargs)) is not None:
                    return rewritten
        arguments: list[Any] = []
        for arg in (*args, *kwargs.values()):
            arguments += arg if type(arg) in (list, tuple) else [arg]
        others = [arg for arg in arguments if id(arg) not in self.numbers]
        if len(others) == len(arguments):
            return func(*args, **kwargs)
        if not _is_pointwise(name) or any(isinstance(arg, Tensor) and arg.dim() for arg in others):
            raise _NotElementwise
        result = func(*args, **kwargs)
        self.replayable = False
        if not isinstance(result, Tensor) or result.shape != (1,):  # such as max, which is pointwise with two tensors
            raise _NotElementwise
        return self._numbered(result)

    def _numbered(self, result: Tensor) -> Tensor:
        self.numbers[id(result)] = len(self.tensors)
        self.tensors.append(result)
        return result


class Program:
    """One step of ``rule``, for parameters that are ``like`` one and share the scalar state ``scalars``.

    Attributes:
        scalars: the scalar state after the step.
        operations: what the rule does, or ``None`` if some of that cannot be replayed. The parameter, the gradient and
            the moments are the first values, and each operation makes the next.
        results: for the parameter and for each moment, the number of its value before the step and after it.
    """

    def __init__(
        self, rule: Rule, hyperparameters: Mapping[str, Any], moments: Sequence[str], scalars: State, like: Tensor
    ) -> None:
        def call(param: Tensor, grad: Tensor, *tensors: Tensor) -> tuple[list[Tensor], State]:
            state = {**scalars, **dict(zip(moments, tensors, strict=True))}
            param, state = rule.update(param, grad, state, **hyperparameters)
            return [param, *(state[name] for name in moments)], {key: state[key] for key in scalars}

        probes = torch.zeros(2 + len(moments), 1, dtype=like.dtype, device="cpu").unbind()
        with _Recorder(probes) as recorder:
            results, self.scalars = call(*probes)
        if any(id(value) in recorder.numbers for value in self.scalars.values()):
            raise _NotElementwise  # state for each entry of a parameter that is one number
        self._call, self._like = call, like
        numbers = [recorder.numbers.get(id(result), -1) for result in results]
        self.results = dict(zip([PARAM, *range(2, len(probes))], numbers, strict=True))
        self.operations = recorder.operations if recorder.replayable and -1 not in numbers else None

    @functools.cached_property
    def _steps(self) -> list[tuple[Callable[..., Any], Operation]]:
        """Choose the in-place form wherever the first operand is not needed later. The gradient is never written."""
        operations = self.operations or []
        last_use = {operand: index for index, operation in enumerate(operations) for operand in operation.operands}
        steps = []
        for index, operation in enumerate(operations):
            first = operation.operands[0]
            in_place = first != GRAD and last_use[first] == index and first not in self.results.values()
            steps.append((_REPLAYABLE[operation.name][in_place], self._with_tensor_constant(operation)))
        return steps

    def _with_tensor_constant(self, operation: Operation) -> Operation:
        """Turn the constant into a tensor once. On the CPU, torch would do that anew for each tensor of a list."""
        if operation.name not in ("add", "mul") or not operation.constants:
            return operation
        if not self._like.is_cpu or self._like.element_size() < 4:
            return operation
        constant = self._like.new_full((), operation.constants[0])
        return operation._replace(constants=(constant,), keywords={"alpha": 1} if operation.name == "add" else {})

    def run(self, operands: list[list[Tensor]]) -> None:
        """Step, in place, the lists ``[params, grads, *moments]``."""
        if self.operations is None:
            by_param = [self._call(*row)[0] for row in zip(*operands, strict=True)]
            results = list(map(list, zip(*by_param, strict=True)))
        else:
            values = list(operands)
            for function, (_, numbers, constants, keywords) in self._steps:
                inputs = [values[number] for number in numbers]
                made = function(*inputs, *constants, **keywords)
                values.append(inputs[0] if function.__name__[-1] == "_" else made)
            results = [values[number] for number in self.results.values()]
        pairs = zip(self.results, results, strict=True)
        copies = [(operands[output], result) for output, result in pairs if result is not operands[output]]
        if not copies:
            return
        # A result may lie in the memory of another output, so it is cloned before any output is overwritten.
        overwritten = {id(operands[output][0]) for output in self.results}
        copies = [(out, [part.clone() for part in new] if id(new[0]) in overwritten else new) for out, new in copies]
        for output, result in copies:
            foreach("copy_")(output, list(result))


def record(
    rule: Rule, hyperparameters: Mapping[str, Any], moments: Sequence[str], scalars: State, like: Tensor
) -> Program | None:
    """Return the program of one step, or ``None`` if the rule reads a norm, a shape or anything else across entries."""
    try:
        return Program(rule, hyperparameters, moments, scalars, like)
    except _NotElementwise:
        return None
