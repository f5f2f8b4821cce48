"""Which parameters of a PEFT model are its base model's, and what they were called before PEFT wrapped it."""

from collections.abc import Collection, Iterator
from typing import Literal, NamedTuple

from torch import Tensor, nn

from ..names import clean_modules, join


class Place(NamedTuple):
    """Where a module or a parameter lies.

    The ``part`` is ``"copy"`` in an adapter's own copy of a module (``modules_to_save``), and ``"replaced"`` in the
    module that such a copy stands in for.
    """

    plain_name: str = ""  # without the names that PEFT has added
    part: Literal["outside", "base", "adapter", "copy", "replaced"] = "outside"
    root: nn.Module | None = None  # the model that has the adapters
    tuner: nn.Module | None = None  # PEFT's model for one method, such as LoraModel
    adapter_layer: nn.Module | None = None  # PEFT's layer around this one


def is_peft(module: object, *class_names: str) -> bool:
    """Whether ``module`` is an instance of one of these classes of PEFT."""
    return any(cls.__name__ in class_names and cls.__module__.startswith("peft.") for cls in type(module).__mro__)


def places_in(model: nn.Module) -> Iterator[tuple[str, Tensor, Place]]:
    """Each parameter that lies in a model with adapters, under each of its names."""
    modules: dict[str, tuple[Place, nn.Module]] = {}
    for path, module in clean_modules(model):
        parent_path, _, key = path.rpartition(".")
        if path in modules:  # inside a wrapper such as DDP
            place = modules[path][0]
        elif path:
            place = _inside(*modules[parent_path], key)
        else:
            place = Place()
        if place.root is None and _has_adapters(module):
            place = place._replace(part="base", root=module)
        modules[path] = place, module
        if place.root is not None:
            for key, param in module.named_parameters(recurse=False, remove_duplicate=False):
                yield join(path, key), param, _inside(place, module, key)


def _has_adapters(module: nn.Module) -> bool:
    return "peft_config" in vars(module) or is_peft(module, "PeftModel", "PeftMixedModel", "BaseTunerLayer")


def _inside(place: Place, module: nn.Module, key: str) -> Place:
    """The place of what ``module``, which lies at ``place``, holds as ``key``."""
    if place.root is None:
        return Place(join(place.plain_name, key))
    if is_peft(module, "PeftModel", "PeftMixedModel"):
        wrapped = "base_model"
    elif is_peft(module, "BaseTuner", "AdaptionPromptModel", "AdaptedAttention"):
        wrapped = "model"
        place = place._replace(tuner=place.tuner or module)
    elif is_peft(module, "BaseTunerLayer"):
        wrapped = "base_layer"
        place = place._replace(adapter_layer=place.adapter_layer or module)
    elif is_peft(module, "ModulesToSaveWrapper"):
        return place._replace(part="copy" if key == "modules_to_save" else "replaced", adapter_layer=module)
    elif place.part == "copy" and place.adapter_layer is not None:  # key is an adapter's name
        return place._replace(adapter_layer=None)
    else:
        return place._replace(plain_name=join(place.plain_name, key))
    return place if key == wrapped else place._replace(part="adapter")


def base_weights_under(model: nn.Module, held: Collection[Tensor]) -> set[Tensor]:
    """The parameters of each model whose adapters are among ``held``, but for the adapters themselves."""
    places = [(param, place) for _, param, place in places_in(model)]
    roots = {place.root for param, place in places if place.part in ("adapter", "copy") and param in held}
    return {param for param, place in places if place.root in roots and place.part in ("base", "copy")}
