"""Parameters from which a layer computes its weight: weight normalization, and ``torch.nn.utils.parametrize``."""

import re
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.weight_norm import WeightNorm

from ...pure.parameters.weight_norm import from_saved_form, normalized_weight, to_saved_form
from ..host.hooks import Hooks, hooks_of, put_hook
from ..host.modes import evaluating
from ..inplace.tensors import is_sharded, placed_like, whole

_Conversion = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
_ORIGINAL = re.compile(r"(^|.*\.)parametrizations\.(\w+)\.original\d*")


class SafeWeightNorm(WeightNorm):
    """The hook of ``torch.nn.utils.weight_norm``, except that a row of zeros gives zeros and not NaN.

    Weight normalization computes each row of the weight ``name`` as ``g * v / ‖v‖``, with one gain ``g`` for each index
    of the dimension ``dim``. Pruning can leave a row of ``v`` with no weight, so :func:`~regrow.stateful.sparsify` puts
    this hook in place of torch's. You need not make one yourself; the name is public because a pickled model contains
    it. ``torch.nn.utils.remove_weight_norm`` removes it as it does torch's.

    Example:
        >>> from regrow.stateful import SafeWeightNorm
        >>> layer = torch.nn.Module()
        >>> layer.weight_g, layer.weight_v = torch.ones(2, 1), torch.tensor([[3.0, 4.0], [0.0, 0.0]])
        >>> SafeWeightNorm("weight", dim=0).compute_weight(layer)
        tensor([[0.6000, 0.8000],
                [0.0000, 0.0000]])
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickled layer lacks the hooks of its ``state_dict``, so they are added again."""
        vars(self).update(state)
        if "state_hooks" in state:
            _save_empty_rows_safely(state["state_hooks"], f"{self.name}_v")

    def compute_weight(self, module: nn.Module) -> Tensor:
        """Return the weight of ``module``, from its gain and direction."""
        return normalized_weight(getattr(module, f"{self.name}_g"), getattr(module, f"{self.name}_v"))


class _SafeParametrization(nn.Module):
    """The same for ``torch.nn.utils.parametrizations.weight_norm``."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, gain: Tensor, direction: Tensor) -> Tensor:
        return normalized_weight(gain, direction)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return torch.norm_except_dim(weight, 2, self.dim), weight


def computed_name(name: str, names: Container[str]) -> str:
    """The name of the tensor that a layer computes from the parameter ``name``, or else ``name`` itself."""
    if found := _ORIGINAL.fullmatch(name):
        return found[1] + found[2]
    if name.endswith(("_g", "_v")) and f"{name[:-2]}_g" in names and f"{name[:-2]}_v" in names:
        return name[:-2]
    return name.removesuffix("_orig")  # spectral_norm's and prune's


def gain_name(name: str) -> str | None:
    """What the gain would be called, if ``name`` were the direction of a weight normalization."""
    if name.endswith(".original1"):
        return f"{name[:-1]}0"
    return f"{name[:-1]}g" if name.endswith("_v") else None


def is_gain_of(gain: Tensor, direction: Tensor) -> bool:
    """Whether ``gain`` has the shape of the norms of ``direction``: one in all, or one for each index of an axis."""
    if gain.dim() != direction.dim():
        return not gain.dim()
    kept = [size == full for size, full in zip(gain.shape, direction.shape, strict=True) if size != 1]
    return kept in ([], [True])


def is_weight_norm(chain: parametrize.ParametrizationList) -> bool:
    return isinstance(chain[0], _SafeParametrization) or type(chain[0]).__name__ == "_WeightNorm"


def has_weight_norm_hook(module: nn.Module, key: str) -> bool:
    """Whether ``key`` is what ``torch.nn.utils.weight_norm`` leaves: a plain tensor, beside a gain and a direction."""
    own = dict(module.named_parameters(recurse=False))
    return f"{key}_g" in own and f"{key}_v" in own and isinstance(vars(module).get(key), Tensor)


def make_weight_norm_safe(module: nn.Module, direction: Tensor) -> None:
    """Have a row of zeros in ``direction`` give zeros and not NaN, in ``module`` and in its ``state_dict``."""
    for chain in module.modules():
        if isinstance(chain, parametrize.ParametrizationList) and getattr(chain, "original1", None) is direction:
            chain[0] = _SafeParametrization(vars(chain[0])["dim"])
            _save_empty_rows_safely(_state_hooks(chain), "original1")
    hooks = hooks_of(module.register_forward_pre_hook)
    for key, hook in list(hooks.items()):
        if type(hook) in (WeightNorm, SafeWeightNorm) and getattr(module, f"{hook.name}_v") is direction:
            hooks[key] = SafeWeightNorm(hook.name, hook.dim)
            hooks[key].state_hooks = _state_hooks(module)
            _save_empty_rows_safely(hooks[key].state_hooks, f"{hook.name}_v")
            if not is_sharded(direction):
                hooks[key](module, ())  # or the module would show the dense weight until its next call


def _state_hooks(module: nn.Module) -> tuple[Hooks, Hooks]:
    return hooks_of(module.register_state_dict_post_hook), hooks_of(module.register_load_state_dict_pre_hook)


def _save_empty_rows_safely(hooks: tuple[Hooks, Hooks], key: str) -> None:
    put_hook(hooks[0], key, partial(_after_saving, key))
    put_hook(hooks[1], key, partial(_before_loading, key))


def _after_saving(key: str, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if not isinstance(state.get(prefix + key), nn.Parameter):  # keep_vars=True asks for the parameters themselves
        state.update(converted_rows(to_saved_form, state, prefix + key))


def _before_loading(key: str, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state.update(converted_rows(from_saved_form, state, prefix + key))


def converted_rows(convert: _Conversion, state: Mapping[str, Any], name: str) -> dict[str, Tensor]:
    """The direction ``name`` and its gain after ``convert``. Empty if they stay the same, or are no such pair."""
    gain_key = gain_name(name) or ""
    gain, direction = state.get(gain_key), state.get(name)
    if not (isinstance(gain, Tensor) and isinstance(direction, Tensor) and is_gain_of(gain, direction)):
        return {}
    if direction.is_meta:
        return {}
    old_gain = whole(gain)
    new_gain, new_direction = convert(old_gain, whole(direction))
    if new_gain is old_gain:
        return {}
    return {gain_key: placed_like(new_gain, gain), name: placed_like(new_direction, direction)}


def compute(chain: nn.Module, tensors: dict[str, Tensor]) -> Tensor:
    """The result of a parametrization from ``tensors``. In evaluation mode, spectral normalization changes nothing."""
    with evaluating(chain):
        return torch.func.functional_call(chain, tensors, ())


def keeps_zeros(chain: nn.Module, param: Tensor) -> bool:
    """Whether a zero in ``param`` is a zero in the result. Made-up values show terms that start at zero."""
    generator = torch.Generator().manual_seed(0)
    pruned = torch.zeros((), dtype=torch.bool)
    tensors = {}
    for name, one in chain.named_parameters():
        values = torch.rand(one.shape, generator=generator, device="cpu") + 0.5
        if one is param:
            pruned = torch.rand(one.shape, generator=generator, device="cpu") < 0.5
            pruned.view(-1)[:1] = True
            values = values.masked_fill(pruned, 0)
        tensors[name] = values.to(one.device, one.dtype)
    try:
        result = compute(chain, tensors)
    except RuntimeError:  # such as an inverse of what pruning has made singular
        return False
    return result.shape == param.shape and not result.cpu()[pruned].any()
