"""Both forms of a result of ``compress`` load again, and give the same outputs in ONNX Runtime."""

import pytest
import torch

from regrow import compress, load_shrunk
from tests.pruning.families import family

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def inputs(kind, rows):
    return torch.randn(rows, 3, 8, 8) if kind == "resnet" else torch.randint(2, 50, (rows, 5))


@pytest.mark.slow
@pytest.mark.usefixtures("time_by_work")
@pytest.mark.parametrize("portable", [True, False])
@pytest.mark.parametrize(
    ("kind", "sizes"), [("distilbert", {"n_layers": 2}), ("resnet", {"depths": [2], "hidden_sizes": [64]})]
)
def test_a_saved_result_exports(kind, sizes, portable, tmp_path):
    model, _ = family(kind, **sizes)
    batches = inputs(kind, 128).split(32)
    small, report = compress(model, batches, multiply_adds=0.6, steps=0, portable=portable, progress=False)
    assert report.is_portable == portable
    small.save_pretrained(tmp_path)
    if portable:
        loaded = type(model).from_pretrained(tmp_path)
    else:
        with pytest.raises(RuntimeError, match="mismatch"):
            type(model).from_pretrained(tmp_path)
        loaded = load_shrunk(model, tmp_path)
    any_batch = ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(loaded, (inputs(kind, 2),), tmp_path / "small.onnx", dynamic_shapes=any_batch, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "small.onnx", providers=["CPUExecutionProvider"])
    x = inputs(kind, 3)
    [logits] = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), small(x).logits, rtol=1e-4, atol=1e-6)
