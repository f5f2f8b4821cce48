"""Fine-tune distilgpt2 on a text file: dense, pruned in one shot, and pruned gradually.

    python docs/examples/prune_distilgpt2.py book.txt

Every run starts from the same weights and sees the same batches. One-shot prunes by magnitude before the first step;
gradual gets to the same sparsity over the first two thirds of the steps. The last tenth of the text is held out.
"""

import argparse
import copy
import math
from pathlib import Path

import torch

from regrow.stateful import sparsify


def positive(kind):
    def number(text):
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return value

    return number


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder (%(default)s)")
    parser.add_argument("--steps", type=positive(int), default=300, help="for each of the five runs (%(default)s)")
    parser.add_argument("--batch-size", type=positive(int), default=4, help="sequences in a step (%(default)s)")
    parser.add_argument("--context", type=positive(int), default=128, help="tokens in a sequence (%(default)s)")
    parser.add_argument("--lr", type=positive(float), default=1e-4, help="AdamW's learning rate (%(default)s)")
    parser.add_argument("--device", default="cpu", help="where to train (%(default)s)")
    return parser.parse_args(argv)


def read_text(path):
    try:
        return path.read_text(encoding="utf-8")
    except OSError as error:
        raise SystemExit(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"{path} is not UTF-8 text: byte {error.start} cannot be decoded.") from None


def load(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer  # slow, so only once the text is known to be good

    try:
        return AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load the model {name}: {error}") from None


def split(tokens, options):
    """Return the tokens to train on, and the held-out ones as whole sequences."""
    if len(tokens) < 10 * options.context:
        raise SystemExit(
            f"{options.text} is too short: it has {len(tokens)} tokens, and needs {10 * options.context} to hold out "
            "one sequence. Give a longer text or a smaller --context."
        )
    held_out = len(tokens) // 10 // options.context * options.context
    return tokens[:-held_out], tokens[-held_out:].view(-1, options.context)


def one_shot(sparsity):
    return {"sparsity": sparsity, "init_method": "topk"}


def gradual(sparsity, steps):
    stop = max(2 * steps // 3, 1)
    ramp = {"type": "polynomial", "init": 0.0, "final": sparsity, "stop": stop}
    return {"algorithm": "gmp", "sparsity": ramp, "update": {"freq": max(stop // 10, 1), "stop": stop}}


def loss_of(model, sequences):
    logits = model(sequences, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), sequences[:, 1:].flatten())


def fine_tune(model, tokens, config, options):
    """Train ``model``, and return the share of zeros in the weights that the config selects."""
    torch.manual_seed(0)
    windows = tokens.unfold(0, options.context, 1)
    starts = torch.randint(len(windows), (options.steps, options.batch_size))
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, fused=True)
    if config is not None:
        optimizer = sparsify(model, optimizer, {**config, "seed": 0})  # with a seed, dropout is alike in every run
    model.train()
    for batch in starts:
        loss_of(model, windows[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    if config is None:
        return 0.0
    weights = [model.get_parameter(name) for name in optimizer.masks()]
    return sum(int((weight == 0).sum()) for weight in weights) / sum(weight.numel() for weight in weights)


@torch.no_grad()
def perplexity(model, sequences, batch_size):
    model.eval()
    total = sum(loss_of(model, batch) * len(batch) for batch in sequences.split(batch_size))
    return float((total / len(sequences)).exp())


def main(argv=None):
    options = parse_arguments(argv)
    text = read_text(options.text)
    pretrained, tokenizer = load(options.model)
    if not 2 <= options.context <= (longest := pretrained.config.max_position_embeddings):
        raise SystemExit(f"--context is {options.context}, but {options.model} takes from 2 to {longest} tokens.")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"], device=options.device)
    training, held_out = split(tokens, options)

    runs = [("dense", None)]
    for sparsity in (0.5, 0.8):
        runs += [("one-shot", one_shot(sparsity)), ("gradual", gradual(sparsity, options.steps))]
    print(f"{len(training)} tokens to train on, {held_out.numel()} held out\n")
    print("| Method | Sparsity | Held-out perplexity |\n|---|---|---|", flush=True)
    for method, config in runs:
        model = copy.deepcopy(pretrained).to(options.device)
        sparsity = fine_tune(model, training, config, options)
        print(f"| {method} | {sparsity:.0%} | {perplexity(model, held_out, options.batch_size):.1f} |", flush=True)


if __name__ == "__main__":
    main()
