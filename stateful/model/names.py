"""The names of modules and parameters, less the prefixes of compile, DDP and activation checkpointing."""

from collections.abc import Iterator

from torch import nn

WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def clean_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module under each of its paths. A wrapper comes just before what it wraps, under the same path."""
    seen: dict[str, tuple[str, nn.Module]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        parent_path, _, key = path.rpartition(".")
        clean, parent = seen.get(parent_path, ("", model))
        hidden = key in WRAPPER_NAMES or (key == "module" and isinstance(parent, _PARALLEL))
        seen[path] = (clean if hidden else join(clean, key)), module
        yield seen[path]


def join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of ``torch.compile`` and DDP."""
    return [module for path, module in clean_modules(model) if not path][-1]
