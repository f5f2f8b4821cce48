"""Prune distilgpt2 in one shot, recover it, and print its perplexity.

    python -m tests.benchmarks.recovery wiki.test.raw

Calibration and test are those of ``tests.benchmarks.one_shot``. Recovery takes batches of one row from the second half
of the text, without the rows that calibrate; the test rows are in the first half.
"""

import copy
import time

from regrow.stateful import prune, recover
from regrow.stateful.model.transformers.language_models import batches_of, perplexity
from tests.benchmarks import timing
from tests.benchmarks.one_shot import load, make_parser


def main(argv=None):
    parser = make_parser(__doc__)
    parser.add_argument("--sparsity", type=float, default=0.7)
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args(argv)
    dense, second_half, calibration, test = load(options)
    rows = [row for row in second_half if not (row == calibration).all(1).any()]
    batches = [{"input_ids": row[None], "use_cache": False} for row in rows]

    model, start = copy.deepcopy(dense), time.perf_counter()
    config = prune(model, options.sparsity, batches_of(calibration), progress=False)

    def report(stage, seconds):
        weights = [model.get_parameter(name) for name in config["param_filter"]]
        zeros = sum(int((weight == 0).sum()) for weight in weights) / sum(weight.numel() for weight in weights)
        timing.row(stage, f"{zeros:.0%}", f"{perplexity(model, test):.1f}", f"{seconds:.1f}")

    timing.head("After", "Zeros", "Perplexity", "Seconds")
    report("prune", time.perf_counter() - start)
    start = time.perf_counter()
    result = recover(model, dense, batches, options.steps, progress=False)
    report("recover", time.perf_counter() - start)
    print(result)


if __name__ == "__main__":
    main()
