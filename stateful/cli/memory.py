"""Whether the work of ``regrow prune`` fits in the machine's memory."""

import torch
from torch import nn

_BYTES_TO_RECOVER = 28  # for each weight, beside the teacher
_COPIES_TO_COMPRESS = 4  # the original, the copy that is refitted, the values that it had, and the results


def check_room_to_recover(model: nn.Module, device: torch.device) -> None:
    needed = sum(_BYTES_TO_RECOVER * param.numel() + param.nbytes for param in model.parameters())
    _check_room(needed, device, "--recover trains the whole model in memory", "Leave it out.")


def check_room_to_compress(model: nn.Module, device: torch.device) -> None:
    needed = _COPIES_TO_COMPRESS * sum(param.nbytes for param in model.parameters())
    advice = "--sparsity holds only one block at a time."
    _check_room(needed, device, "--speedup holds several copies of the model in memory", advice)


def _check_room(needed: int, device: torch.device, work: str, advice: str) -> None:
    import psutil  # type: ignore[import-untyped]  # it comes with Accelerate

    memory = psutil.virtual_memory().total
    if device.type == "cpu" and needed > memory:
        raise ValueError(
            f"{work}, which takes about {needed / 1e9:.1f} GB, but this machine has {memory / 1e9:.1f} GB. {advice}"
        )
