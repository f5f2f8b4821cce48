"""The optimizer's step against ``torch.optim``'s default: python -m tests.benchmarks.step [OPTIMIZER ...]"""

import sys

import torch
from torch import nn

from regrow import stateful
from tests.benchmarks.timing import head, medians, ms, row, start, times

OPTIONS = {"Adagrad": {}, "AdamW": {}, "Adam": {}, "RMSprop": {}, "SGD": {"momentum": 0.9}}
BLOCK = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]
MODELS = {"12 large tensors, 21M weights": BLOCK * 3, "400 small tensors, 1.6M weights": [(64, 64)] * 400}


def parameters(shapes):
    model = nn.ParameterList(torch.randn(shape) for shape in shapes)
    for param in model:
        param.grad = torch.randn_like(param)
    return model


def contenders(name, shapes):
    def make(library, config=None, **options):
        model = parameters(shapes)
        optimizer = getattr(library, name)(model.parameters(), **OPTIONS[name], **options)
        return model, optimizer if config is None else stateful.sparsify(model, optimizer, config)

    model, plain = make(torch.optim)
    pairs = [(param.detach(), torch.rand_like(param) < 0.1) for param in model]

    def multiplied():
        plain.step()
        for weight, mask in pairs:
            weight.mul_(mask)

    hooked, masked = make(stateful, 0.9)

    def hooks():
        for param in hooked:
            for hook in param._post_accumulate_grad_hooks.values():
                hook(param)

    return {
        "default": make(torch.optim)[1].step,
        "fused": make(torch.optim, fused=True)[1].step if name != "RMSprop" else None,
        "then `mul_`": multiplied,
        "wrapped": make(torch.optim, 0.9)[1].step,
        "wrapped, fused": make(torch.optim, 0.9, fused=True)[1].step if name != "RMSprop" else None,
        "ours, dense": make(stateful)[1].step,
        "ours, masked": masked.step,
        "ours, packed": make(stateful, {"sparsity": 0.9, "packed": True})[1].step,
        "hooks in backward": hooks,
    }


if __name__ == "__main__":
    start()
    for title, shapes in MODELS.items():
        for index, name in enumerate(sys.argv[1:] or OPTIONS):
            functions = contenders(name, shapes)
            seconds = medians({key: function for key, function in functions.items() if function}, rounds=15)
            others = list(functions)[1:]
            if index == 0:
                head(title, "default, ms", *others)
            ratios = [times(seconds[key] / seconds["default"]) if key in seconds else "-" for key in others]
            row(name, ms(seconds["default"]), *ratios)
