"""Try groups out: removing some of their units must compute what masking them does.

Tracing sees tensors, but not sizes that are written into the code, as in ``x.view(-1, 400)``. A trial does.
"""

import contextlib
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....pure.masks.structure.units import Flags, UnitGroup, best_in_best_parts, kept_indices, unit_mask, without_units
from ..inputs import Inputs
from ..names import clean_modules, join
from .deferred import DeferredCopy
from .outputs import difference, precise_outputs, widened
from .resizing import copy_with, is_learned, tensors_of
from .scopes import Scope, by_scope, first_inputs, module_paths
from .variation import OtherTokens, varied_example

_TOLERANCE = 1e-3


class StandIn:
    """A copy of a model with random parameters, in float32 or better.

    The model's own may hide what a unit does: it may be masked already, or a gain may start at zero.
    """

    def __init__(self, model: nn.Module) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self.model = copy_with(model, self._drawn(tensors_of(model))).eval()
        self.tensors = tensors_of(self.model)
        self.examples: list[Inputs] = []  # the user's, and a varied one
        self.for_training: list[Inputs] = []  # one that runs in training too, if any: a detector wants targets then

    def _drawn(self, tensors: Mapping[str, Tensor]) -> dict[Tensor, Tensor]:
        drawn = {}
        alike = defaultdict(list)
        for name, tensor in tensors.items():
            if not is_learned(name, tensor) or tensor.layout != torch.strided:
                drawn[tensor] = widened(tensor.clone())
            elif sum(size > 1 for size in tensor.shape) > 1:
                alike[tensor.shape[1:], tensor.dtype, tensor.device].append(tensor)
            else:
                mean = 0 if name.endswith(("bias", "mean")) else 1  # that of a gain or a variance
                drawn[tensor] = _placed_like(self._uniform(tensor.shape).add_(mean - 0.5), tensor)
        for weights in alike.values():
            drawn |= self._drawn_weights(weights)
        return drawn

    def _drawn_weights(self, weights: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """Weights whose rows have one shape. They are views of one tensor, each of which starts at another row."""
        row = weights[0].shape[1:]
        rows = self._uniform([max(map(len, weights)) + len(weights) - 1, *row]).sub_(0.5)
        rows *= (12 / row.numel()) ** 0.5  # a weight then keeps the variance of its inputs
        rows = _placed_like(rows, weights[0])
        return {weight: rows[start : start + len(weight)] for start, weight in enumerate(weights)}

    def use_example(self, example: Inputs) -> None:
        """Try groups on ``example``, and on what can be made of it."""
        self.examples = [example, varied_example(example, partial(self.run, self.model))]
        for one in reversed(self.examples):
            with contextlib.suppress(Exception):
                self.run(self.model, one, as_in_training=True)
                self.for_training = [one]
                break

    @staticmethod
    def run(model: nn.Module, example: Inputs, as_in_training: bool = False) -> dict[str, Tensor]:
        """The outputs of ``model``, with the tokens of ``example`` varied."""
        with OtherTokens():
            return precise_outputs(model, example, as_in_training)

    def failures(self, groups: Sequence[UnitGroup]) -> dict[str, str]:
        """The groups that cannot lose units, each with the reason. All others can do so together.

        Each failure takes several trials to find. So most are found in their own modules, and not in the whole model.
        """
        kept = {group.name: self._some_units(group) for group in groups}
        whole = Scope("", self.model, self.examples, self.for_training)
        if not groups or self._failure(whole, groups, kept) is None:
            return {}
        failed: dict[str, str] = {}
        for scope, within in self._scopes(groups):
            failed |= self._failures_in(scope, within, kept)
        return failed | self._failures_in(whole, [group for group in groups if group.name not in failed], kept)

    def _scopes(self, groups: Sequence[UnitGroup]) -> Iterator[tuple[Scope, list[UnitGroup]]]:
        """The modules that hold some of ``groups`` and run by themselves, each with those groups."""
        modules = {path: module for module, path in module_paths(self.model).items()}
        within = by_scope(groups, modules)
        scopes = {modules[path]: Scope(path, modules[path], [], []) for path in within}
        for as_in_training, examples in ((False, self.examples), (True, self.for_training)):
            for example in examples:
                calls = first_inputs(scopes, partial(self.run, self.model, example, as_in_training))
                for module, inputs in calls.items():
                    with contextlib.suppress(Exception):
                        self.run(module, inputs, as_in_training)
                        (scopes[module].for_training if as_in_training else scopes[module].examples).append(inputs)
        return ((scope, within[scope.path]) for scope in scopes.values())

    def _failures_in(self, scope: Scope, groups: Sequence[UnitGroup], kept: Flags) -> dict[str, str]:
        passed: list[UnitGroup] = []
        failed = {}

        def admit(candidates: Sequence[UnitGroup]) -> None:
            why = self._failure(scope, [*passed, *candidates], kept)
            if why is None:
                passed.extend(candidates)
            elif len(candidates) == 1:
                failed[candidates[0].name] = why
            else:
                half = len(candidates) // 2
                admit(candidates[:half])
                admit(candidates[half:])

        if groups:
            admit(groups)
        return failed

    def _failure(self, scope: Scope, groups: Sequence[UnitGroup], kept: Flags) -> str | None:
        """Why ``groups`` cannot be cut down to their ``kept`` units, if they cannot."""
        indices = {self.tensors[name]: dims for name, dims in kept_indices(groups, kept).items()}
        readers = {one.name.rpartition(".")[0] for group in groups for one in group.slices if one.role == "inputs"}
        params = set(scope.module.parameters())
        try:
            masking = {one: partial(_masked, indices=dims) for one, dims in indices.items() if one in params}
            with DeferredCopy(scope.module, masking) as masked:
                expected = self._results(scope, masked.model, readers)
            removing = {one: partial(without_units, indices=dims) for one, dims in indices.items()}
            with DeferredCopy(scope.module, removing) as small:
                found = self._results(scope, small.model, readers)
                for example in scope.for_training:
                    self.run(small.model, example, as_in_training=True)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            return f"the model's code depends on their number ({type(error).__name__}: {first_line})"
        for pair in zip(expected, found, strict=True):
            if why := difference(*pair, _TOLERANCE):
                return f"removing some is not the same as masking them: {why}"
        return None

    def _some_units(self, group: UnitGroup) -> Tensor:
        """Flag between a half and three quarters, so that groups which must stay equal seldom do so by chance.

        The draw depends on the group alone, so its trial ends the same whichever others are tried.
        """
        self._generator.manual_seed(zlib.crc32(group.name.encode()))
        step = group.part_multiple
        each = step * self._some(group.size // group.parts // step)
        parts = self._some(group.parts) if group.has_grouped_queries() else group.parts
        return best_in_best_parts(self._uniform([group.parts, group.size // group.parts]), parts, each)

    def _some(self, size: int) -> int:
        fewest = (size + 1) // 2
        most = max(3 * size // 4, fewest)
        return fewest + int(self._uniform([]) * (most - fewest + 1))

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def _results(self, scope: Scope, copy: nn.Module, readers: set[str]) -> list[dict[str, Tensor]]:
        """For each example the norms of the outputs of ``readers``, since a deep model may dampen a change.

        The whole model's outputs count too. Those of a module within it may rightly lose units.
        """
        norms: dict[str, Tensor] = {}

        def note(path: str, module: nn.Module, args: Any, output: Any) -> None:
            if isinstance(output, Tensor):
                norms[f"the output of {path!r}"] = output.cpu().double().norm()

        for inner, module in clean_modules(copy):
            path = join(scope.path, inner) if inner else scope.path
            if path in readers and not any(list(child.parameters()) for child in module.children()):
                module.register_forward_hook(partial(note, path))
        results = []
        for example in scope.examples:
            outputs = self.run(copy, example)
            results.append(norms | ({} if scope.path else outputs))
        return results


def _placed_like(values: Tensor, tensor: Tensor) -> Tensor:
    return values.to(tensor.device, torch.promote_types(tensor.dtype, torch.float32))


def _masked(tensor: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    return tensor * unit_mask(tensor, indices)
