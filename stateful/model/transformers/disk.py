"""Transformers leaves out some steps for the weights that it keeps on disk. Here they are made up for."""

import re
from typing import Any

import torch
from torch import nn

from ....pure.lookup import Lookup
from ..offloading import Offloaded, offloaded_tensors


def match_ordinary_loading(model: Any) -> None:
    """Give the offloaded weights the dtypes and the ties that they would have in memory, and check their shapes."""
    offloaded = offloaded_tensors(model)
    dtypes = model._get_dtype_plan(model.dtype)  # by glob: some weights stay in float32 in a model of 16 bits
    places = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        if (place := offloaded.get(_module_and_key(model, name))) is None:
            continue
        places[name] = place
        for glob, dtype in dtypes.items():
            if re.search(glob.replace("*", ".*"), name):
                param.data = param.data.to(dtype)
                place.read_as(dtype)
    for target, source in model.all_tied_weights_keys.items():
        if target in places and source in places and _share_values(places[target], places[source]):
            setattr(*_module_and_key(model, target), model.get_parameter(source))
    for name, place in places.items():
        stored, needed = tuple(place.read().shape), tuple(model.get_parameter(name).shape)
        if stored != needed:
            raise ValueError(f"{model.name_or_path} holds {name!r} as {stored}, but its config needs {needed}.")


def _share_values(first: Offloaded, second: Offloaded) -> bool:
    """Have both find the values, if the files hold only one of them. False if they hold two that differ."""
    for one, other in ((first, second), (second, first)):
        if one.key not in one.hook.weights_map:
            redirect, _ = one.replacement(Lookup({one.key: other}, Offloaded.read))
            redirect()
            return True
    return first.source() == second.source() or torch.equal(first.read(), second.read())


def _module_and_key(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key
