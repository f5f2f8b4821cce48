"""Other ways to a given share of a model's multiply-adds: Torch-Pruning, and regrow's ranking by magnitude."""

import copy
import signal
import warnings
from contextlib import contextmanager
from fnmatch import fnmatch

import torch
import torch_pruning
from torch.utils.flop_counter import FlopCounterMode

from regrow import SparsityWarning, prune, shrink

PEER_SECONDS = 60
TOLERANCE = 0.004

# For each type of model, the layers that keep their outputs, and those whose outputs are the residual stream.
# Torch-Pruning raises on SmolLM2's attention, whose 192 channels of keys do not divide by its 9 heads.
PEER_LAYERS = {
    "distilbert": (["*classifier"], ["*.out_lin", "*.lin2"]),
    "resnet": (["classifier"], ["resnet.embedder", "*.shortcut", "*.layer.2"]),
    "llama": (["lm_head", "*.[qkv]_proj"], ["*.o_proj", "*.down_proj"]),
}
MLP_LAYERS = ["*.ffn.lin?", "*.mlp.*_proj", "*.fc?", "*.DenseReluDense.w?"]


def layers(model, globs):
    return {name: module for name, module in model.named_modules() if any(fnmatch(name, glob) for glob in globs)}


@torch.no_grad()
def multiply_adds(model, example, globs=None):
    """The multiply-adds with weights, of the model or of some layers. Attention's own products are not counted."""
    with FlopCounterMode(display=False) as counter:
        model(**example)
    counts, aten = counter.get_flop_counts(), torch.ops.aten
    names = [f"{type(model).__name__}.{name}" for name in layers(model, globs)] if globs else ["Global"]
    return sum(counts[name].get(one, 0) for name in names for one in (aten.mm, aten.addmm, aten.convolution)) // 2


def by_magnitude(dense, example, share):
    """Each group of a Transformer loses a like share of its units. Its neurons make up for the rounding of heads."""

    def pruned(heads, neurons):
        model = copy.deepcopy(dense)
        distribution = {f"{name}.weight": neurons for name in layers(model, MLP_LAYERS)}
        config = {"sparsity": heads, "distribution": distribution, "pattern": "units", "method": "magnitude"}
        prune(model, {**config, "example": example})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The model's Transformers config", SparsityWarning)
            return shrink(model, example)

    total, mlps = multiply_adds(dense, example), multiply_adds(dense, example, MLP_LAYERS)
    attention = multiply_adds(dense, example, ["*.[qkvo]", "*.[qkvo]_*", "*.out_proj", "*.out_lin"])
    sparsity = (1 - share) * total / (attention + mlps)
    model = pruned(sparsity, sparsity)
    excess = multiply_adds(model, example) / total - share
    return model if abs(excess) < TOLERANCE else pruned(sparsity, max(sparsity + excess * total / mlps, 0))


@contextmanager
def cpu_limit(seconds):
    def give_up(*_):
        raise TimeoutError(f"no result after {seconds} s")

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def peer_at(dense, example, ratio, inner):
    """Torch-Pruning with the settings of its README for a ResNet, and of its example for BERT."""
    model, config = copy.deepcopy(dense), dense.config
    head, stream = PEER_LAYERS[config.model_type]
    heads = dict.fromkeys(layers(model, ["*.[qkv]_lin"]).values(), getattr(config, "num_attention_heads", 0))
    pruner = torch_pruning.pruner.BasePruner(
        model,
        example,
        importance=torch_pruning.importance.GroupMagnitudeImportance(p=2),
        forward_fn=lambda model, example: model(**example).logits,
        ignored_layers=list(layers(model, head + stream if inner else head).values()),
        pruning_ratio=ratio,
        round_to=4 if heads else 8,
        num_heads=heads,
        prune_num_heads=True,
        prune_head_dims=False,
        head_pruning_ratio=ratio,
        out_channel_groups={},  # its default is one dict for all pruners, which they write to
    )
    pruner.step()
    return model


def by_peer(dense, example, share, inner=False):
    """Bisect Torch-Pruning's ratio. Where its rounding skips ``share``, it gets the next larger model.

    With ``inner``, the residual stream keeps its width, as with ``--bottleneck`` in its example for ViT.
    """
    total, low, high, best = multiply_adds(dense, example), 0.0, 1.0, dense
    for _ in range(9):
        ratio = (low + high) / 2
        with cpu_limit(PEER_SECONDS):
            model = peer_at(dense, example, ratio, inner)
        excess = multiply_adds(model, example) / total - share
        if abs(excess) < TOLERANCE:
            return model
        low, high, best = (ratio, high, model) if excess > 0 else (low, ratio, best)
    return best
