"""One input through each form of a pruned model, in torch and in ONNX Runtime: python -m tests.benchmarks.shipping

Weights are random, since sizes and times do not depend on training. int8 is each runtime's own static quantization,
of weights and activations. A file is a compact file; in int8, its weights are rounded with a scale for each output.
"""

import argparse
import copy
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from onnxruntime import quantization
from torch import nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

from regrow.stateful import dense_state_dict, prune, save_compact, shrink, to_sparse_layers
from regrow.stateful.training.models import mlp, resnet
from tests.benchmarks.timing import head, medians, ms, row, start, times

CALLS = 5


def resnet18():
    model = resnet((3, 224, 224), 1000, channels=(64, 128, 256, 512), blocks=2)
    model.stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
    model.stem_relu = nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    last = {"memory_format": torch.channels_last}
    return model.to(**last), torch.randn(1, 3, 224, 224).contiguous(**last)


MODELS = {"resnet18": resnet18, "mlp": lambda: (mlp((784,), 10, hidden=(2048, 2048, 2048)), torch.randn(1, 784))}


def forms(dense, x):
    masked, units = copy.deepcopy(dense), copy.deepcopy(dense)
    config = prune(masked, {"sparsity": 0.9, "exclude": lambda name, _: name.startswith("stem.")})
    prune(units, {"sparsity": 0.5, "pattern": "units", "example": x, "method": "magnitude"})
    layers = copy.deepcopy(masked)
    to_sparse_layers(layers, config, example=x, force=True)
    return {"dense": dense, "90%, masked": masked, "90%, sparse layers": layers, "half the units": shrink(units, x)}


def torch_int8(model, x):
    prepared = quantize_fx.prepare_fx(copy.deepcopy(model), get_default_qconfig_mapping("x86"), (x,))
    prepared(x)
    return quantize_fx.convert_fx(prepared)


class OneInput(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def sessions(model, x, folder):
    """ONNX Runtime's calls in float32 and in int8."""
    paths, feed = (folder / "float32.onnx", folder / "int8.onnx"), {"x": x.contiguous().numpy()}
    torch.onnx.export(model, (x,), paths[0], input_names=["x"], external_data=False, verbose=False)
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(*paths, OneInput(feed), per_channel=True, activation_type=unsigned)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    calls = [partial(onnxruntime.InferenceSession(path, options).run, None, feed) for path in paths]
    torch.testing.assert_close(torch.from_numpy(calls[0]()[0]), model(x), rtol=1e-3, atol=1e-4)
    return calls


def megabytes(model, int8, folder):
    tensors = dense_state_dict(model)
    for name, weight in list(tensors.items()) if int8 else ():
        if weight.dim() > 1:
            scale = weight.abs().amax(list(range(1, weight.dim())), keepdim=True).clamp(min=1e-12) / 127
            tensors[name], tensors[f"{name}_scale"] = (weight / scale).round().to(torch.int8), scale
    save_compact(tensors, folder / "model.safetensors")
    return (folder / "model.safetensors").stat().st_size / 1e6


def repeated(function):
    return lambda: [function() for _ in range(CALLS)]


@torch.no_grad()
def measure(dense, x, folder):
    models, calls = forms(dense.eval(), x), {}
    for name, model in models.items():
        calls[name, False, "torch"] = partial(model, x)
        if "sparse layers" not in name:
            calls[name, True, "torch"] = partial(torch_int8(model, x), x)
            calls[name, False, "onnx"], calls[name, True, "onnx"] = sessions(model, x, folder)
    seconds = medians({key: repeated(call) for key, call in calls.items()})

    def cell(*key):
        ratio = seconds["dense", False, key[2]] / seconds.get(key, 1)
        return f"{ms(seconds[key] / CALLS)} ({times(ratio)})" if key in seconds else "-"

    head("Form", "Type", "File, MB", "torch, ms", "ONNX Runtime, ms")
    for name, int8, _ in (key for key in calls if key[2] == "torch"):
        size = f"{megabytes(models[name], int8, folder):.1f}"
        row(name, "int8" if int8 else "float32", size, cell(name, int8, "torch"), cell(name, int8, "onnx"))
    for what, part in (("in all", slice(None)), ("before the head", slice(-1))):
        before, after = (sum(map(torch.numel, models[one][part].parameters())) for one in ("dense", "half the units"))
        print(f"Parameters {what}: {after:,} of {before:,}, or {after / before:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    start()
    print(f"ONNX Runtime {onnxruntime.__version__}")
    for name in options.models:
        print(f"\n{name}")
        with tempfile.TemporaryDirectory() as temporary:
            measure(*MODELS[name](), Path(temporary))
