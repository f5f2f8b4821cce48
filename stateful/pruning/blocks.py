"""Divide a model into the blocks that are pruned one after another."""

from collections.abc import Collection, Iterator

from torch import Tensor, nn

_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_MOST_WEIGHTS = 16  # a decoder layer with cross-attention has ten


def find_blocks(model: nn.Module, weights: Collection[Tensor]) -> dict[nn.Module, set[Tensor]]:
    """Return the blocks, each with those of ``weights`` that it holds. Some hold none, such as an embedding.

    A block is an item of a list of modules, or a module beside such lists. One that holds too many weights is divided.
    """
    wanted = set(weights)

    def held(module: nn.Module) -> set[Tensor]:
        return wanted.intersection(module.parameters())

    def blocks_in(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            has_list = any(isinstance(one, _LISTS) and held(one) for one in child.modules())
            is_item = isinstance(parent, _LISTS) and not isinstance(child, _LISTS)
            is_too_large = len(held(child)) > _MOST_WEIGHTS
            if (has_list and not is_item) or is_too_large:
                yield from blocks_in(child)
            else:
                yield child

    return {block: held(block) for block in blocks_in(model)}
