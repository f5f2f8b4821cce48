"""Text classifiers in ONNX Runtime, in float32 and with its dynamic quantization to int8."""

import logging
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import onnx
import torch
from onnxruntime import quantization

from tests.benchmarks.timing import onnx_int8_options, onnx_session

INPUTS = ("input_ids", "attention_mask")


def as_model(path):
    """The file as a function that is called like a model of Transformers."""
    session = onnx_session(path, torch.get_num_threads())

    def call(**batch):
        logits = session.run(None, {name: batch[name].numpy() for name in INPUTS})[0]
        return SimpleNamespace(logits=torch.from_numpy(logits))

    return call


@torch.no_grad()
def exported(model, batch):
    """The model in each type, for batches of any size and length."""
    inputs = {name: batch[name] for name in INPUTS}
    shapes = dict.fromkeys(INPUTS, dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC))
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        paths = {name: Path(folder) / f"{name}.onnx" for name in ("float32", "int8")}
        logging.disable(logging.WARNING)
        graph = torch.onnx.export(model, kwargs=inputs, dynamic_shapes=shapes, verbose=False).model_proto
        onnx.save(graph, paths["float32"])
        del graph.graph.value_info[:]  # the quantizer transposes weights, and then trips over their recorded shapes
        quantization.quantize_dynamic(graph, paths["int8"], per_channel=True, **onnx_int8_options())
        logging.disable(logging.NOTSET)
        models = {name: as_model(path) for name, path in paths.items()}
    torch.testing.assert_close(models["float32"](**inputs).logits, model(**inputs).logits, rtol=1e-3, atol=1e-3)
    return models
