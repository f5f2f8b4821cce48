"""Frozen layers beside dense int8 in ONNX Runtime: python -m tests.benchmarks.frozen [linear] [resnet]

linear  twelve pairs of layers, 768 → 3072 → 768, on 1 and on 128 rows. The peer is dynamic quantization.
resnet  ResNet-18 on one image. The peer is static quantization.

Weights are random, and pruned by magnitude. Each figure is the peer's time over ours, on as many threads.
"""

import argparse
import copy
import logging
import tempfile
import warnings
from functools import partial
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnxruntime import quantization
from torch import nn

from regrow import freeze, prune
from regrow.stateful import FrozenLayer
from regrow.stateful.training import models
from tests.benchmarks import timing

THREADS = (1, 2)


class OneInput(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def resnet18():
    model = models.resnet((3, 224, 224), 1000, channels=(64, 128, 256, 512), blocks=2)
    model.stem = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
    model.stem_relu = nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    last = {"memory_format": torch.channels_last}
    return model.to(**last), torch.randn(1, 3, 224, 224).contiguous(**last)


def peers(model, x, is_static):
    """For each number of threads, a function that runs an input in ONNX Runtime's int8."""
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        shapes = None if is_static else ({0: torch.export.Dim.DYNAMIC},)
        graph = torch.onnx.export(model, (x,), input_names=["x"], dynamic_shapes=shapes, verbose=False).model_proto
        del graph.graph.value_info[:]  # the quantizer transposes weights, and then trips over their recorded shapes
        onnx.save(graph, paths[0])
        options = timing.onnx_int8_options()
        if is_static:
            reader, unsigned = OneInput({"x": x.contiguous().numpy()}), quantization.QuantType.QUInt8
            quantization.quantize_static(*paths, reader, per_channel=True, activation_type=unsigned, **options)
        else:
            quantization.quantize_dynamic(*paths, weight_type=quantization.QuantType.QInt8, **options)
        return {count: partial(run, timing.onnx_session(paths[1], count)) for count in THREADS}


def run(session, x):
    return session.run(None, {"x": x.contiguous().numpy()})


def pruned(dense, sparsity):
    model = copy.deepcopy(dense)
    if sparsity:
        prune(model, {"sparsity": sparsity, "exclude": lambda name, _: name.startswith("stem.")})
    return model


def compare(label, model, peer, inputs, rounds):
    """Print a row with a cell for each input. Each timed call follows one of the same model, which warms the caches."""
    cells = []
    for x in inputs:
        contenders = timing.on_threads({"ours": partial(model, x)}, THREADS)
        contenders |= {(count, "peer"): partial(peer[count], x) for count in THREADS}
        seconds = timing.medians(contenders, rounds, warm=True)
        ratios = " / ".join(timing.times(seconds[count, "peer"] / seconds[count, "ours"]) for count in THREADS)
        cells.append(f"{ratios} ({timing.ms(seconds[1, 'ours'])} of {timing.ms(seconds[1, 'peer'])} ms)")
    timing.row(*label, *cells)


def table(dense, inputs, is_static, options):
    peer = peers(dense, inputs[-1], is_static)
    timing.head("Sparsity", "Type", "Layers in it", *(f"{len(x)} at once, one thread / two" for x in inputs))
    compare(("0%", "torch's float32", "-"), dense, peer, inputs, options.rounds)
    for sparsity in options.sparsities:
        model = pruned(dense, sparsity)
        for name in options.dtypes if sparsity else {"int8"}.intersection(options.dtypes):
            frozen = freeze(model, inputs[-1], dtype=getattr(torch, name))
            count = sum(isinstance(one, FrozenLayer) and f", {name}," in repr(one) for one in frozen.modules())
            compare((f"{sparsity:.0%}", name, count), frozen, peer, inputs, options.rounds)


def linear(options):
    layers = [layer for _ in range(12) for layer in (nn.Linear(768, 3072), nn.Linear(3072, 768))]
    for layer in layers:  # which keeps the size of the activations, so that the biases do not hide errors
        nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    table(nn.Sequential(*layers).eval(), [torch.randn(rows, 768) for rows in options.rows], False, options)


def resnet(options):
    model, x = resnet18()
    model(torch.randn(2, *x.shape[1:]))  # for the statistics of its batch norms
    table(model.eval(), [x], True, options)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["linear", "resnet"])
    parser.add_argument("--sparsities", nargs="+", type=float, default=[0, 0.5, 0.7, 0.8, 0.9, 0.95])
    parser.add_argument("--dtypes", nargs="+", choices=["int8", "float32"], default=["int8"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 128])
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args(argv)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    timing.start()
    print(f"ONNX Runtime {onnxruntime.__version__}")
    with torch.no_grad():
        for name in options.models:
            {"linear": linear, "resnet": resnet}[name](options)


if __name__ == "__main__":
    main()
