"""A training step in float32 and under bfloat16 autocast, dense and sparse: python -m tests.benchmarks.autocast

The networks are Transformers' ResNet-18 on 16 pictures, and two ViT-B blocks on 8, of 112 × 112. Both have AdamW, which
is fused for the dense one. The sparse one has RigL at 90%, between its updates. Each takes its faster memory format.
"""

import argparse
from functools import partial

import torch
import transformers as tf

import regrow
from tests.benchmarks import timing
from tests.benchmarks.layer import FORMATS

CONFIG = {"algorithm": "rigl", "sparsity": 0.9, "update": {"freq": 10**6}}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def resnet():
    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 100}
    return tf.ResNetForImageClassification(tf.ResNetConfig(**sizes))


def vit():
    return tf.ViTForImageClassification(tf.ViTConfig(num_hidden_layers=2, image_size=112, num_labels=100))


def step(model, optimizer, batch, dtype):
    optimizer.zero_grad()
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        loss = model(**batch).loss
    loss.backward()
    optimizer.step()


def steps(make, pictures, formats):
    found = {}
    for label, form in formats.items():
        x = torch.randn(pictures, 3, 112, 112).contiguous(memory_format=form)
        batch = {"pixel_values": x, "labels": torch.randint(100, (pictures,))}
        for name, dtype in DTYPES.items():
            dense, sparse = (make().to(memory_format=form) for _ in range(2))
            regrow.to_sparse_layers(sparse, CONFIG, example=batch, autocast=dtype)
            fused = torch.optim.AdamW(dense.parameters(), 1e-4, fused=True)
            ours = regrow.sparsify(sparse, regrow.AdamW(sparse.parameters(), 1e-4), CONFIG)
            found[f"dense {name} {label}"] = partial(step, dense, fused, batch, dtype)
            found[f"sparse {name} {label}"] = partial(step, sparse, ours, batch, dtype)
    return found


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)
    timing.start()
    kinds = [f"{kind} {name}" for kind in ("dense", "sparse") for name in DTYPES]
    timing.head("Network", "Threads", "Fastest dense, ms", *(f"Speed-up: {kind}" for kind in kinds))
    for name, *setting in (("ResNet-18", resnet, 16, FORMATS), ("ViT", vit, 8, {"": torch.contiguous_format})):
        seconds = timing.medians(timing.on_threads(steps(*setting)), options.rounds)
        for threads in (1, 2):
            dense = timing.fastest(seconds, threads, "dense")
            speedups = (timing.times(dense / timing.fastest(seconds, threads, kind)) for kind in kinds)
            timing.row(name, threads, timing.ms(dense), *speedups)


if __name__ == "__main__":
    main()
