"""Time a whole distilgpt2 training step: dense, with RigL at 90%, and with ``torch.nn.utils.prune``.

    python -m tests.benchmarks.distilgpt2

Ordinary steps and steps that update the masks are timed apart, and weighted 99 to 1. The model has random weights.
"""

import argparse
import copy
import statistics
import time
from collections import defaultdict

import torch
from torch.nn.utils import prune
from transformers import GPT2Config, GPT2LMHeadModel

from regrow.stateful import sparsify
from tests.benchmarks import timing

SPARSITY, FREQ, TARGET = 0.9, 100, 1.05
WARM_UP = 2
PRUNE = "torch.nn.utils.prune"


def contenders(config, update_steps, fused):
    """The same model three times, each with ``torch.optim.AdamW``. The sparse two start from the same masks."""
    dense = GPT2LMHeadModel(config).train()
    rigl, pruned = copy.deepcopy(dense), copy.deepcopy(dense)
    settings = {"algorithm": "rigl", "sparsity": SPARSITY, "update": {"steps": update_steps}}
    sparse = sparsify(rigl, adamw(rigl, fused), settings)
    for name, mask in sparse.masks().items():
        path, _, key = name.rpartition(".")
        prune.custom_from_mask(pruned.get_submodule(path), key, mask)
    return {"dense": (dense, adamw(dense, fused)), "RigL": (rigl, sparse), PRUNE: (pruned, adamw(pruned, fused))}


def adamw(model, fused):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=fused)


def seconds_of_step(model, optimizer, tokens):
    start = time.perf_counter()
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.perf_counter() - start


def measure(config, shape, rounds, updates, fused=False):
    """Return each contender's ordinary steps, which take turns, and then RigL's updating steps as ``"update"``."""
    last = WARM_UP + rounds
    runs = contenders(config, list(range(last + 1, last + 1 + updates)), fused)
    names, seconds = list(runs), defaultdict(list)
    for number in range(last):
        tokens = torch.randint(config.vocab_size, shape)
        for name in names[number % 3 :] + names[: number % 3]:
            seconds[name].append(seconds_of_step(*runs[name], tokens))
    seconds = {name: values[WARM_UP:] for name, values in seconds.items()}
    sparsity = runs["RigL"][1].sparsity_optimizer
    assert sparsity.updates == 0
    seconds["update"] = [
        seconds_of_step(*runs["RigL"], torch.randint(config.vocab_size, shape)) for _ in range(updates)
    ]
    assert sparsity.updates == updates
    return seconds


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=12, help="ordinary steps of each contender")
    parser.add_argument("--updates", type=int, default=3, help="steps on which RigL updates")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--fused", action="store_true", help="give every contender the fused AdamW")
    parser.add_argument("--tiny", action="store_true", help="a toy model, only to see that the script runs")
    options = parser.parse_args(argv)
    if (
        min(options.batch_size, options.rounds, options.updates, options.threads) < 1
        or not 2 <= options.context <= 1024
    ):
        parser.error("every count must be at least 1, and --context from 2 to 1024")

    timing.start(options.threads)
    tiny = {"vocab_size": 64, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(**tiny) if options.tiny else GPT2Config(n_layer=6)
    seconds = measure(config, (options.batch_size, options.context), options.rounds, options.updates, options.fused)
    step = {name: statistics.median(values) for name, values in seconds.items()}
    update = step.pop("update")
    average = {**step, "RigL": ((FREQ - 1) * step["RigL"] + update) / FREQ}

    model = "A toy" if options.tiny else "distilgpt2"
    print(f"{model}, {options.batch_size} x {options.context} tokens, medians of {options.rounds} steps")
    timing.head("Method", "Step (ms)", "Fastest to slowest", "Updating step (ms)", "Average (ms)", "Against dense")
    for name in step:
        spread = f"{timing.ms(min(seconds[name]))} to {timing.ms(max(seconds[name]))}"
        updating = timing.ms(update) if name == "RigL" else ""
        ratio = f"{average[name] / average['dense']:.3f}×"
        timing.row(name, timing.ms(step[name]), spread, updating, timing.ms(average[name]), ratio)
    print(f"\nRigL takes at most {TARGET}× the dense step: {average['RigL'] <= TARGET * average['dense']}")
    print(f"RigL is faster than {PRUNE}: {average['RigL'] < average[PRUNE]}")


if __name__ == "__main__":
    main()
