"""Run a pure elementwise rule in place.

Called on whole tensors, a pure rule allocates every intermediate and is many times slower than ``torch.optim``. So
the rule is called once a step on one-entry probes, which records its operations and works out its coefficients. The
record is then replayed on lists of cache-sized tiles, overwriting each operand that is not read again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...pure.optimizers.rule import Rule, State

_BINARY = ("add", "sub", "mul", "div", "maximum", "minimum")
_OPERATIONS = {
    name: (getattr(torch, f"_foreach_{name}"), getattr(torch, f"_foreach_{name}_"))
    for name in (*_BINARY, "lerp", "addcmul", "addcdiv", "sqrt", "rsqrt", "reciprocal", "neg", "abs", "sign")
}
_QUESTIONS = ("__get__", "is_floating_point", "is_complex")
PARAM, GRAD = 0, 1


class _Operation(NamedTuple):
    name: str
    operands: tuple[int, ...]
    constants: tuple[Any, ...]
    keywords: Mapping[str, Any]


class _Recorder(TorchFunctionMode):
    """Numbers each tensor that comes from a probe, and notes the operation that made it."""

    def __init__(self, probes: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors = list(probes)
        self.numbers = {id(probe): number for number, probe in enumerate(probes)}
        self.operations: list[_Operation] = []
        self.replayable = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        operands = tuple(self.numbers[id(arg)] for arg in args if id(arg) in self.numbers)
        name = func.__name__
        if not operands or (name in _QUESTIONS and not isinstance(result, Tensor)):
            return result
        constants = args[len(operands) :]
        numbers_only = all(isinstance(constant, int | float) for constant in (*constants, *kwargs.values()))
        alpha_on_number = name in _BINARY and constants and kwargs
        if name in _OPERATIONS and numbers_only and not alpha_on_number:
            self.operations.append(_Operation(name, operands, constants, kwargs))
            self.numbers[id(result)] = len(self.tensors)
            self.tensors.append(result)
        else:
            self.replayable = False
        return result


class Program:
    """One step of ``rule``, for the parameters that are ``like`` one and share the rankless state ``scalars``.

    Attributes:
        scalars: the rankless state after the step.
        keeps_zeros: whether an entry whose weight, gradient and state are zero stays so, and needs no mask after.
    """

    def __init__(
        self, rule: Rule, hyperparameters: Mapping[str, Any], names: Sequence[str], scalars: State, like: Tensor
    ) -> None:
        def call(param: Tensor, grad: Tensor, *moments: Tensor) -> tuple[list[Tensor], State]:
            state = {**scalars, **dict(zip(names, moments, strict=True))}
            param, state = rule.update(param, grad, state, **hyperparameters)
            return [param, *(state[name] for name in names)], {key: state[key] for key in scalars}

        probes = torch.zeros(2 + len(names), 1, dtype=like.dtype, device="cpu").unbind()
        with _Recorder(probes) as recorder:
            results, self.scalars = call(*probes)
        self.keeps_zeros = not torch.cat(results).any()
        self._call, self._like = call, like
        self._homes = [PARAM, *range(2, len(probes))]
        self._results = [recorder.numbers.get(id(result), -1) for result in results]
        self._steps = self._plan(recorder.operations) if recorder.replayable and -1 not in self._results else None

    def _plan(self, operations: list[_Operation]) -> list[tuple[Callable[..., Any], _Operation]]:
        """Choose the in-place form wherever the first operand is not needed later. The gradient is never written."""
        last_use = {operand: index for index, operation in enumerate(operations) for operand in operation.operands}
        steps = []
        for index, operation in enumerate(operations):
            first = operation.operands[0]
            spent = first != GRAD and last_use[first] == index and first not in self._results
            steps.append((_OPERATIONS[operation.name][spent], self._with_tensor_constant(operation)))
        return steps

    def _with_tensor_constant(self, operation: _Operation) -> _Operation:
        """On the CPU, torch wraps a Python number anew for each tensor of a list, which costs more than a small one."""
        if operation.name not in ("add", "mul") or not operation.constants:
            return operation
        if not self._like.is_cpu or self._like.element_size() < 4:
            return operation
        constant = self._like.new_full((), operation.constants[0])
        return operation._replace(constants=(constant,), keywords={"alpha": 1} if operation.name == "add" else {})

    def run(self, operands: list[list[Tensor]]) -> None:
        """Step, in place, the lists ``[params, grads, *moments]``."""
        if self._steps is None:
            results = list(map(list, zip(*(self._call(*row)[0] for row in zip(*operands, strict=True)), strict=True)))
        else:
            values = list(operands)
            for function, (_, numbers, constants, keywords) in self._steps:
                inputs = [values[number] for number in numbers]
                made = function(*inputs, *constants, **keywords)
                values.append(inputs[0] if function.__name__[-1] == "_" else made)
            results = [values[number] for number in self._results]
        moved = [
            (operands[home], new) for home, new in zip(self._homes, results, strict=True) if new is not operands[home]
        ]
        # A result may sit in another one's place, so it is taken out of there before any is put back.
        places = {id(operands[home][0]) for home in self._homes} if moved else ()
        moved = [(home, [part.clone() for part in new] if id(new[0]) in places else new) for home, new in moved]
        for home, new in moved:
            torch._foreach_copy_(home, list(new))
