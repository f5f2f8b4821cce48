"""Prune distilgpt2 to 2:4, train LoRA on it under the masks, and merge.

    python -m tests.benchmarks.adapters wiki.test.raw

The rows for calibration and for the test are those of the benchmark one_shot. Each step trains on one row of the second
half. LoRA has rank 8 on all linear layers of the blocks, and AdamW's learning rate falls linearly from 1e-3.
"""

import time

import torch
from peft import LoraConfig, get_peft_model

from regrow.stateful import prune, sparsify
from regrow.stateful.model.transformers.language_models import batches_of, loss_of, perplexity
from tests.benchmarks import timing
from tests.benchmarks.one_shot import METHODS, load, make_parser


def train(model, config, rows):
    optimizer = sparsify(model, torch.optim.AdamW(model.parameters(), lr=1e-3), config)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(rows))
    model.train()
    for row in rows:
        loss_of(model, row[None]).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()


@torch.no_grad()
def logits_of(model, rows):
    return model(input_ids=rows, use_cache=False).logits


def is_two_of_four(layer):
    weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T  # GPT-2 stores its inputs first
    return bool((weight.unflatten(1, (-1, 4)).count_nonzero(2) == 2).all())


def main(argv=None):
    parser = make_parser(__doc__)
    parser.add_argument("--method", choices=METHODS, help="how to prune (prune's default)")
    parser.add_argument("--rows", type=int, default=64, help="the most rows for calibration and the test (%(default)s)")
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args(argv)
    base, second, calibration, test = load(options)
    calibration, test = calibration[: options.rows], test[: options.rows]
    torch.manual_seed(0)

    timing.head("Model", "Perplexity")
    timing.row("dense", f"{perplexity(base, test):.1f}")
    config = prune(base, {"pattern": "2:4", "method": options.method}, batches_of(calibration), progress=False)
    timing.row("2:4", f"{perplexity(base, test):.1f}")

    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    rows = second[torch.randperm(len(second))[: options.steps]]
    start = time.perf_counter()
    train(model, config, rows)
    seconds = (time.perf_counter() - start) / len(rows)
    timing.row(f"after {len(rows)} steps of LoRA, {seconds:.1f} s each", f"{perplexity(model, test):.1f}")

    unmerged = logits_of(model, test[:2])
    merged = model.merge_and_unload()
    timing.row("merged", f"{perplexity(merged, test):.1f}")
    sparse = [is_two_of_four(merged.get_submodule(name.removesuffix(".weight"))) for name in config["init_method"]]
    print(f"\n{sum(sparse)} of the merged model's {len(sparse)} pruned weights are 2:4.")
    difference = (logits_of(merged, test[:2]) - unmerged).abs().max()
    print(f"Merging changes a logit by at most {difference:.1e}. The largest is {unmerged.abs().max():.0f}.")


if __name__ == "__main__":
    main()
