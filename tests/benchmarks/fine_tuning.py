"""Fine-tune distilgpt2 at 70% sparsity: after one-shot pruning, and under gradual magnitude pruning.

    python -m tests.benchmarks.fine_tuning wiki.test.raw

Calibration and test are those of ``tests.benchmarks.one_shot``. Both runs see the same batches, which come from the
second half of the text; the test rows are in the first. Gradual pruning rises on a cubic over two thirds of the steps.
"""

import copy

import torch

from regrow.stateful import prune, sparsify
from regrow.stateful.model.transformers.language_models import batches_of, loss_of, perplexity
from tests.benchmarks import timing
from tests.benchmarks.one_shot import load, make_parser


def gradual(sparsity, steps):
    stop = max(2 * steps // 3, 1)
    ramp = {"type": "polynomial", "init": 0.0, "final": sparsity, "stop": stop}
    return {"algorithm": "gmp", "sparsity": ramp, "update": {"freq": max(stop // 10, 1), "stop": stop}}


def fine_tune(model, config, rows, options):
    """AdamW, at a rate that falls to zero over the last third of the steps."""
    torch.manual_seed(0)
    order = torch.cat([torch.randperm(len(rows)) for _ in range(options.steps * options.batch_size // len(rows) + 1)])
    optimizer = sparsify(model, torch.optim.AdamW(model.parameters(), lr=options.lr, fused=True), {**config, "seed": 0})
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(3 * (1 - step / options.steps), 1))
    model.train()
    for batch in order.split(options.batch_size)[: options.steps]:
        loss_of(model, rows[batch]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def main(argv=None):
    parser = make_parser(__doc__)
    parser.add_argument("--sparsity", type=float, default=0.7)
    parser.add_argument("--steps", type=int, default=90, help="of each run (%(default)s)")
    parser.add_argument("--batch-size", type=int, default=1, help="rows in a step (%(default)s)")
    parser.add_argument("--lr", type=float, default=1e-4)
    options = parser.parse_args(argv)
    dense, training, calibration, test = load(options)
    pruned = copy.deepcopy(dense)
    config = prune(pruned, options.sparsity, batches_of(calibration), progress=False)

    def report(method, steps, model):
        weights = [model.get_parameter(name) for name in config["param_filter"]]
        zeros = sum(int((weight == 0).sum()) for weight in weights) / sum(weight.numel() for weight in weights)
        timing.row(method, steps, f"{zeros:.0%}", f"{perplexity(model, test):.1f}")

    timing.head("Method", "Steps", "Zeros", "Perplexity")
    report("one-shot", 0, pruned)
    fine_tune(pruned, config, training, options)
    report("one-shot, then fine-tuning", options.steps, pruned)
    fine_tune(dense, gradual(options.sparsity, options.steps), training, options)
    report("gradual magnitude pruning", options.steps, dense)


if __name__ == "__main__":
    main()
