"""How much each sample and each output of a layer matters: one backward pass of the dense model for each batch."""

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...pure.one_shot.guidance import gradient_products, gradient_sizes, output_direction, sample_weights
from ..host.warning import warn
from ..model.info import ParameterInfo
from ..model.outputs import Output, main_outputs
from .batches import Batch
from .replay import Replay
from .tensor_file import Stored, TensorFile
from .uses import Use, real_flags, real_samples
from .weight_store import WeightStore

_SAVED_IN_MEMORY = 1 << 30  # bytes of activations for one backward pass. The others wait on disk.
_OUTPUTS_AT_ONCE = 1 << 18


class Importance:
    """The sizes of the gradients at the outputs of ``infos``. Until :meth:`measure` has found any, all count alike."""

    def __init__(self, infos: Collection[ParameterInfo], with_covariances: bool = False) -> None:
        self.squares: dict[tuple[ParameterInfo, int], Tensor] = {}  # summed for each output of each part of a weight
        self.covariances: dict[tuple[ParameterInfo, int], Tensor] = {}  # in their place, if asked for
        self._with_covariances = with_covariances
        self._infos = infos
        self._file = TensorFile()
        self._norms: dict[Hashable, Stored] = {}  # of each sample of a use
        self._norm_sums: dict[ParameterInfo, Tensor] = {}
        self._samples: Counter[ParameterInfo] = Counter()

    def measure(self, model: nn.Module, replay: Replay, batches: list[Batch], store: WeightStore) -> None:
        """Run the backward passes. If the model allows none, nothing is known afterwards."""
        saved = _SavedTensors(model, store)
        try:
            # The hooks use files and the store, so they run on this thread.
            with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
                for batch in batches:
                    with saved.for_one_pass():
                        self._differentiate(replay, batch)
        except OSError:
            raise
        except Exception as error:  # one that has nothing to do with gradients comes again when the batch next runs
            self.squares.clear()
            self.covariances.clear()
            self._norms.clear()
            if isinstance(error, torch.OutOfMemoryError | MemoryError):
                warn("A backward pass has run out of memory, so all samples count alike. Give prune smaller batches.")

    def weights_for(self, use: Use, outputs: Tensor) -> Tensor:
        """How much each sample of ``use`` counts. ``outputs`` has a row for each."""
        stored, info = self._norms.get(use.key), use.product.info
        if stored is None or stored.shape != outputs.shape[:1]:  # such as where a router now chooses other tokens
            return torch.ones(len(outputs), device=outputs.device)
        return sample_weights(self._file.get(stored), self._norm_sums[info] / self._samples[info])

    def _differentiate(self, replay: Replay, batch: Batch) -> None:
        zero = torch.zeros((), device="cpu", requires_grad=True)  # added to each result, so frozen layers get gradients

        def tap(uses: list[Use], result: Tensor) -> Tensor:
            wanted = [use for use in uses if use.product.info in self._infos and not use.product.is_inside]
            if wanted:
                result = result + zero
            for use in wanted:
                product = use.product  # which the hook must not hold, since it holds the inputs
                place = product.info, product.part
                result.register_hook(partial(self._note, batch, use.key, place, product.groups, product.outputs))
            return result

        outputs = [one for one in main_outputs(replay.run_tapped(batch, tap)) if one.values.requires_grad]
        if not outputs:
            raise RuntimeError("The model's output has no gradient.")
        directions = [_direction(batch, output) for output in outputs]
        torch.autograd.grad([output.values for output in outputs], zero, directions)

    def _note(
        self,
        batch: Batch,
        key: Hashable,
        place: tuple[ParameterInfo, int],
        groups: int,
        outputs_of: Callable[[Tensor], Tensor],
        gradient: Tensor | None,
    ) -> None:
        if gradient is None:
            return
        info, rows = place[0], real_samples(batch, outputs_of(gradient))
        norms, squares = gradient_sizes(rows)
        self._norms[key] = self._file.put(norms)
        self._norm_sums[info] = self._norm_sums.get(info, 0) + norms.sum()
        self._samples[info] += len(norms)
        if self._with_covariances:
            self.covariances[place] = self.covariances.get(place, 0) + gradient_products(rows, groups)
        else:
            self.squares[place] = self.squares.get(place, 0) + squares


@torch.no_grad()
def _direction(batch: Batch, output: Output) -> Tensor:
    """The gradient that the backward pass starts from. Logits are large, so it is worked out in pieces."""
    values = output.values if output.values.dim() > 1 else output.values.reshape(-1, 1)
    rows = values.flatten(0, -2)
    direction = torch.empty_like(rows)
    at_once = max(_OUTPUTS_AT_ONCE // max(rows.shape[1], 1), 1)
    for piece, place in zip(rows.split(at_once), direction.split(at_once), strict=True):
        place.copy_(output_direction(piece, output.is_logits))
    if batch.padding is not None:
        direction *= real_flags(batch, values)[:, None]
    return direction.reshape(output.values.shape)


class _SavedTensors:
    """Keeps what a backward pass needs without filling the memory. Weights that go away are loaded again."""

    def __init__(self, model: nn.Module, store: WeightStore) -> None:
        self._store = store
        self._file = TensorFile()
        self._resident = {_memory_of(param) for param in model.parameters() if param not in store.away}
        self._room = 0

    def for_one_pass(self) -> contextlib.AbstractContextManager[Any]:
        self._file.clear()
        self._room = 0 if self._store.away else _SAVED_IN_MEMORY
        return torch.autograd.graph.saved_tensors_hooks(self._save, lambda load: load())

    def _save(self, tensor: Tensor) -> Callable[[], Tensor]:
        tensor = tensor.detach()
        memory = _memory_of(tensor)
        if memory is None or memory in self._resident:
            return lambda: tensor
        if (weight := self._store.owner_of(tensor)) is not None:
            offset = int(tensor.storage_offset() - weight.storage_offset())
            return partial(self._load_view, weight, tensor.shape, tensor.stride(), offset)
        self._room -= tensor.nbytes
        if self._room >= 0:
            return lambda: tensor
        return partial(self._load, self._file.put(tensor), torch.empty_like(tensor, device="meta").stride())

    def _load(self, stored: Stored, stride: tuple[int, ...]) -> Tensor:
        """Some backward kernels count on the strides that the forward pass has left."""
        tensor = self._file.get(stored)
        return tensor if tensor.stride() == stride else tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)

    def _load_view(self, weight: Tensor, shape: torch.Size, stride: tuple[int, ...], offset: int) -> Tensor:
        with self._store.loaded([weight]):
            return weight.detach().as_strided(shape, stride, weight.storage_offset() + offset)


def _memory_of(tensor: Tensor) -> int | None:
    """The address of a plain tensor's storage."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        return None
    return tensor.untyped_storage().data_ptr()
