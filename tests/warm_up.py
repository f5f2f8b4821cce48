"""What the fork server does once, so that no forked process spends seconds on imports and on loading Numba."""

import gc
import importlib

import torch

from regrow import stateful
from tests.helpers import CONFIGS, mlp, train

for name in (
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "lightning",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.trainer",
    "regrow.stateful.cli.train_command",
    "pytest",
):
    importlib.import_module(name)

torch.set_num_threads(1)  # a process that has started OpenMP's threads cannot fork safely
for dtype in (torch.float32, torch.float64):
    for make in (stateful.Adam, stateful.AdamW, torch.optim.AdamW):
        model = mlp(dtype=dtype)
        if make is stateful.AdamW:
            stateful.to_sparse_layers(model, CONFIGS["rigl"], force=True)
        train(model, stateful.sparsify(model, make(model.parameters()), CONFIGS["rigl"]), 4)
del model
gc.collect()
gc.freeze()  # a collection in the child would otherwise copy every page
