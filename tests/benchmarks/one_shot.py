"""Prune distilgpt2 in one shot with each method, and print its perplexity.

    python -m tests.benchmarks.one_shot wiki.test.raw

The text is cut into rows of 256 tokens. Every eighth row of the second half calibrates, 64 in all, and every
seventeenth row of the first half is the test, 32 in all.
"""

import argparse
import copy
import time
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from regrow.stateful import prune
from regrow.stateful.model.transformers.language_models import batches_of, perplexity
from tests.benchmarks import timing
from tests.helpers import token_rows

METHODS = ["magnitude", "wanda", "sparsegpt", "admm", "guided"]
SETTINGS = {"50%": {"sparsity": 0.5}, "70%": {"sparsity": 0.7}, "2:4": {"pattern": "2:4"}}


def make_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 text file, such as WikiText-2's wiki.test.raw")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder (%(default)s)")
    parser.add_argument("--context", type=int, default=256, help="tokens in a row (%(default)s)")
    parser.add_argument("--threads", type=int, default=1)
    return parser


def load(options):
    """Return the model, the second half of the rows, and the rows for calibration and for the test."""
    timing.start(options.threads)
    text = options.text.read_text(encoding="utf-8")
    rows = token_rows(AutoTokenizer.from_pretrained(options.model), text, options.context)
    if len(rows) < 2:
        raise SystemExit(f"{options.text} is too short: it needs two rows of {options.context} tokens.")
    first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
    calibration, test = second[::8][:64], first[::17][:32]
    print(f"{len(rows)} rows: {len(calibration)} for calibration, {len(test)} for the test")
    return AutoModelForCausalLM.from_pretrained(options.model), second, calibration, test


def main(argv=None):
    parser = make_parser(__doc__)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS), metavar="SETTING")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--only-time", action="store_true", help="leave out the perplexities")
    options = parser.parse_args(argv)
    dense, _, calibration, test = load(options)

    def evaluate(model):
        return "" if options.only_time else f"{perplexity(model, test):.1f}"

    timing.head("Sparsity", "Method", "Perplexity", "Seconds")
    timing.row("0%", "dense", evaluate(dense), "")
    for setting in options.settings:
        for method in options.methods:
            model, start = copy.deepcopy(dense), time.perf_counter()
            prune(model, {**SETTINGS[setting], "method": method}, batches_of(calibration), progress=False)
            seconds = time.perf_counter() - start
            timing.row(setting, method, evaluate(model), f"{seconds:.1f}")


if __name__ == "__main__":
    main()
