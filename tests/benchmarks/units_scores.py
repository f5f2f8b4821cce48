"""A language model without a tenth of its MLP neurons, by each score: python -m tests.benchmarks.units_scores TEXT

The text is cut into rows of 128 tokens. The first eight give the perplexity, and the next four the gradient and the
calibration. Nothing is fine-tuned.
"""

import argparse
import copy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from regrow.stateful import prune
from tests.benchmarks.timing import head, row, start

SCORES = {
    "calibration": {},
    "magnitude": {"method": "magnitude"},
    "random": {"init_method": "random", "seed": 0},
    "weight times gradient": {"score": lambda layer: (layer.weight * layer.grad).abs()},
}


@torch.no_grad()
def perplexity(model, rows):
    return f"{model(rows, labels=rows).loss.exp():,.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    start()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(options.model)(options.text.read_text()[:20_000]).input_ids
    test, calibration = torch.tensor(tokens[: 12 * 128]).view(12, 128).split(8)
    model(calibration, labels=calibration).loss.backward()
    dense = copy.deepcopy(model.state_dict())
    head("Score", "Perplexity")
    row("dense", perplexity(model, test))
    for name, settings in SCORES.items():
        config = {"sparsity": 0.1, "pattern": "units", "example": test[:1, :3], "param_filter": "*mlp*", **settings}
        prune(model, config, None if settings else [{"input_ids": calibration, "use_cache": False}])
        row(name, perplexity(model, test))
        model.load_state_dict(dense)
