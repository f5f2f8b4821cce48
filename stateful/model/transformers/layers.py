"""The weights that Transformers stores in ways of its own."""

import re

from torch import nn

from ....pure import Axes

_IN_OUT = Axes(inputs=0, outputs=1)
_STACK_OUT_IN, _STACK_IN_OUT = Axes(stack=0, outputs=1, inputs=2), Axes(stack=0, inputs=1, outputs=2)
_TO_HEADS = Axes(inputs=0, outputs=(1, 2))
# The end of the class's name, the parameter's name, its number of dimensions, and its axes. The first match wins.
_LAYERS = [
    ("Llama4TextExperts", r"\w+_proj", 3, _STACK_IN_OUT),
    ("InklingSharedExperts", r"\w+_proj", 3, _STACK_OUT_IN),
    ("ParallelExperts|FlexibleLinear", "weight", 3, _STACK_OUT_IN),
    ("GroupedLinearLayer|CodebooksHead", "weight", 3, _STACK_IN_OUT),
    ("Rglru", r"\w+_gate_weight", 3, _STACK_IN_OUT),
    ("MambaMixer", r"\w+_proj_weight", 3, _STACK_OUT_IN),
    ("XLNetRelativeAttention", "[qkvr]", 3, _TO_HEADS),
    ("XLNetRelativeAttention", "o", 3, Axes(outputs=0, inputs=(1, 2))),
    ("RelMultiheadAttention", "r_kernel", 3, _TO_HEADS),
    ("", "resolved_weight", 3, _STACK_IN_OUT),
    ("AMSoftmaxLoss", "weight", 2, _IN_OUT),
    ("", "mm_input_projection_weight|text_projection|prompts_visual_projection|proj|w_g", 2, _IN_OUT),
    ("", "(hc_)?fn", 2, Axes()),
]


def is_from_transformers(module: nn.Module) -> bool:
    """Whether Transformers defines the class. FSDP and parametrizations put a subclass of their own in front."""
    homes = (cls.__module__ for cls in type(module).__mro__ if not cls.__module__.startswith(("torch.", "abc")))
    return next(homes).startswith("transformers.")


def is_conv1d(module: nn.Module | None, exactly: bool = False) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is ``(inputs, outputs)``. Unless ``exactly``, a copy counts."""
    is_alike = type(module).__name__ == "Conv1D" and hasattr(module, "nf")
    return is_alike and (not exactly or type(module).__module__ == "transformers.pytorch_utils")


def is_transformers_weight(key: str) -> bool:
    """Whether ``key`` is a weight's name in Transformers. Its other bare parameters are tokens, tables and gains."""
    return key.endswith(("weight", "proj", "projection"))


def transformers_axes(module: nn.Module, key: str, ndim: int) -> Axes | None:
    """The axes of a weight that is known to be stored in a way of its own."""
    if ndim == 3 and isinstance(transposed := getattr(module, "is_transposed", None), bool):  # most stacked experts
        return _STACK_IN_OUT if transposed else _STACK_OUT_IN
    classes = [cls.__name__ for cls in type(module).__mro__ if cls.__module__.startswith("transformers.models.")]
    if "DbrxExpertGLU" in classes:  # its experts lie one below the other in a matrix
        outputs, inputs = (1, 0) if key == "w2" else (0, 1)
        return Axes(outputs, inputs, groups=vars(module)["moe_num_experts"])
    if "DeepseekV4GroupedLinear" in classes:
        return Axes(groups=vars(module)["n_groups"])
    for ending, keys, dimensions, axes in _LAYERS:
        if ndim == dimensions and re.fullmatch(keys, key) and any(re.search(f"({ending})$", name) for name in classes):
            return axes if ending or is_from_transformers(module) else None
    return None
