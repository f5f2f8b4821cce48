"""Try groups out: removing some of their units must compute what masking them does.

Tracing sees tensors, but not sizes that are written into the code, as in ``x.view(-1, 400)``. A trial does.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....pure.masks.structure.units import UnitGroup, best_units, kept_indices, unit_mask, without_units
from ....pure.torch_private import tree_map
from ..example import output_tensors, run_example
from ..names import clean_modules
from .inputs import OtherRows, cloned_example, varied_example
from .precision import full_precision, widened
from .resizing import copy_with, is_learned, tensors_of

_TOLERANCE = 1e-3


def difference(
    expected: Mapping[str, Tensor], found: Mapping[str, Tensor], tolerance: float | None = None
) -> str | None:
    """Say how two sets of results differ, if they do by more than rounding explains."""
    if expected.keys() != found.keys():
        return "the model returns other outputs"
    for name in expected:
        one, other = expected[name].to_dense(), found[name].to_dense()
        if one.shape != other.shape:
            return f"{name} has the shape {tuple(other.shape)}, and not {tuple(one.shape)}"
        if torch.equal(one, other):
            continue
        if not one.is_floating_point() and not one.is_complex():
            return f"{name} has other values"
        limit = tolerance or torch.finfo(one.dtype).eps ** 0.5
        one, other = (tensor.cpu()[~(one.isinf() & (one == other)).cpu()] for tensor in (one, other))
        one, other = (tensor.to(torch.promote_types(one.dtype, torch.float64)) for tensor in (one, other))
        if not (error := float((one - other).norm() / one.norm())) <= limit:
            return f"{name} changes by {error:.2g} of its norm" if error == error else f"{name} is not finite"
    return None


def outputs_of(model: nn.Module, example: Any, training: bool = False) -> dict[str, Tensor]:
    """The outputs of a float32 ``model``, in full precision. ``training`` takes the branches that only it takes."""
    with full_precision(model):
        return output_tensors(run_example(model, tree_map(widened, cloned_example(example)), as_in_training=training))


class StandIn:
    """A copy of a model with random parameters, in float32 or better.

    The model's own may hide what a unit does: it may be masked already, or a gain may start at zero.

    Attributes:
        examples: the user's, and a varied one.
        for_training: one of them that is enough for training, or none. A detector, say, wants its targets then.
    """

    def __init__(self, model: nn.Module) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self.model = copy_with(model, {one: self._drawn(name, one) for name, one in tensors_of(model).items()}).eval()
        self.tensors = tensors_of(self.model)
        self.examples: list[Any] = []
        self.for_training: list[Any] = []

    def _drawn(self, name: str, tensor: Tensor) -> Tensor:
        if not is_learned(name, tensor) or tensor.layout != torch.strided:
            return widened(tensor.clone())
        values = self._uniform(tensor.shape).sub_(0.5)
        if sum(size > 1 for size in tensor.shape) > 1:
            values *= (12 / tensor.shape[1:].numel()) ** 0.5
        elif not name.endswith(("bias", "mean")):
            values += 1
        return values.to(tensor.device, torch.promote_types(tensor.dtype, torch.float32))

    def use_example(self, example: Any) -> None:
        """Try groups on ``example``, and on what can be made of it."""
        self.examples = [example, varied_example(example, partial(self.run, self.model))]
        for one in reversed(self.examples):
            with contextlib.suppress(Exception):
                self.run(self.model, one, training=True)
                self.for_training = [one]
                break

    @staticmethod
    def run(model: nn.Module, example: Any, training: bool = False) -> dict[str, Tensor]:
        """The outputs of ``model``, with the tokens of ``example`` varied."""
        with OtherRows():
            return outputs_of(model, example, training)

    def failures(self, groups: Sequence[UnitGroup]) -> dict[str, str]:
        """The groups that cannot lose units, each with the reason."""
        passed, failed = self._search(groups)
        if failed and self._failure(passed):  # they only fail together, so let them in one by one
            candidates, passed = passed, []
            for group in candidates:
                if why := self._failure([*passed, group]):
                    failed[group.name] = why
                else:
                    passed.append(group)
        return failed

    def _search(self, groups: Sequence[UnitGroup]) -> tuple[list[UnitGroup], dict[str, str]]:
        if not (why := self._failure(groups)):
            return list(groups), {}
        if len(groups) == 1:
            return [], {groups[0].name: why}
        first, second = self._search(groups[: len(groups) // 2]), self._search(groups[len(groups) // 2 :])
        if not first[1] and not second[1]:
            return first[0], dict.fromkeys((group.name for group in second[0]), why)
        return first[0] + second[0], first[1] | second[1]

    def _failure(self, groups: Sequence[UnitGroup]) -> str | None:
        if not groups:
            return None
        indices = kept_indices(groups, {group.name: self._some_units(group) for group in groups})
        tensors = {self.tensors[name]: dims for name, dims in indices.items()}
        readers = {one.name.rpartition(".")[0] for group in groups for one in group.slices if one.role == "inputs"}
        params = set(self.model.parameters())
        try:
            masked = {one: one * unit_mask(one, dims) for one, dims in tensors.items() if one in params}
            expected = self._results(copy_with(self.model, masked), readers)
            del masked
            small = copy_with(self.model, {one: without_units(one, dims) for one, dims in tensors.items()})
            found = self._results(small, readers)
            for example in self.for_training:
                self.run(small, example, training=True)
        except Exception as error:
            if isinstance(error, MemoryError | torch.OutOfMemoryError):
                raise
            first_line = str(error).partition("\n")[0]
            return f"the model's code depends on their number ({type(error).__name__}: {first_line})"
        why = next(filter(None, map(partial(difference, tolerance=_TOLERANCE), expected, found)), None)
        return why and f"removing some is not the same as masking them: {why}"

    def _some_units(self, group: UnitGroup) -> Tensor:
        """Between a half and three quarters, so that groups which must stay equal seldom do so by chance."""
        size, draws = group.size // group.parts, self._uniform([group.size + 1])
        fewest = (size + 1) // 2
        count = fewest + int(draws[0] * (max(3 * size // 4 - fewest, 0) + 1))
        return best_units(group, draws[1:], count * group.parts)

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        return torch.rand(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def _results(self, model: nn.Module, readers: set[str]) -> list[dict[str, Tensor]]:
        """For each example the outputs, and the norms of those of ``readers``: a deep model may dampen a change."""
        results = []
        norms: dict[str, Tensor] = {}

        def note(path: str, module: nn.Module, args: Any, output: Any) -> None:
            if isinstance(output, Tensor):
                norms[f"the output of {path!r}"] = output.cpu().double().norm()

        with _hooks(model, readers, note):
            for example in self.examples:
                outputs = self.run(model, example)
                results.append(norms | outputs)
        return results


@contextlib.contextmanager
def _hooks(model: nn.Module, paths: set[str], note: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for path, module in clean_modules(model):
            if path in paths and not next(module.children(), None):
                stack.enter_context(module.register_forward_hook(partial(note, path)))
        yield
