"""``compress`` on trained models, beside Torch-Pruning and ranking by magnitude at the same multiply-adds.

    python -m tests.benchmarks.compress TASK DATA [--goals 2 0.5] [--contenders compress peer] [--validation]

TASK        DATA
distilbert  a folder with SST-2's train.tsv and dev.tsv, each with lines text<TAB>label
resnet, vit a folder with one JPEG of each ImageNet class, whose sorted names are in the order of the labels;
            vit128 too
smollm, t5  wiki.test.raw
whisper     a folder with 32 WAV files of up to 30 s at 16 kHz, each beside a .txt of its words: see compress_speech

A goal above 1 is a speed-up. One below 1 is the share of the multiply-adds that is left; for smollm, of those in its
blocks. The other contenders get the share that compress ended with, or without compress, that of the goal.

compress             regrow.compress
compress+recover     its result after 150 steps of recover
magnitude            prune with the pattern "units" and the method "magnitude", then shrink
magnitude+recover    that, after as many steps of recover as compress takes, on the same batches
peer                 Torch-Pruning, without fine-tuning
peer-inner           the same, but the residual stream keeps its width
onnx                 the dense model and the results of compress: in ONNX Runtime, in float32 and int8, and frozen

The speed-up is that of one forward pass over batches of the scored data, timed in turn with the dense model.
"""

import argparse
import copy
import inspect
import time
from functools import partial
from pathlib import Path

import torch
import transformers as tf

import regrow
from tests.benchmarks import timing
from tests.benchmarks.compress_onnx import exported
from tests.benchmarks.compress_picture import draw
from tests.benchmarks.compress_rivals import by_magnitude, by_peer, multiply_adds
from tests.benchmarks.compress_tasks import TASKS

PEERS = ["peer", "peer-inner"]
MAGNITUDE = ["magnitude", "magnitude+recover"]
FURTHER_STEPS = 150

# For each task: its goals, its steps (with None, the default of compress), and its contenders.
DEFAULTS = {
    "distilbert": ([2, 4], 0, ["compress", *PEERS, "onnx"]),
    "resnet": ([0.67, 0.52], 0, ["compress", *PEERS]),
    "smollm": ([0.67], 0, ["compress", "compress+recover", *PEERS]),
    **dict.fromkeys(("vit", "vit128", "whisper", "t5"), ([1.5], None, ["compress", *MAGNITUDE])),
}


@torch.no_grad()
def speedups(task, models, rounds):
    """How many times as fast as the dense model each of ``models`` is, as text."""

    def run(model):
        for batch in task.timed:
            model(**batch)

    if not rounds:
        return dict.fromkeys(models, "-")
    seconds = timing.medians({model: partial(run, model) for model in (task.dense, *models)}, rounds)
    return {model: f"{seconds[task.dense] / seconds[model]:.2f}×" for model in models}


def clocked(function, *args, **kwargs):
    """The function's result, and its seconds."""
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start


class Comparison:
    """The table of one task, with a row for each goal and contender."""

    def __init__(self, task, options):
        self.task, self.options = task, options
        self.total = multiply_adds(task.dense, task.example)
        self.head = multiply_adds(task.dense, task.example, ["lm_head"]) / self.total if options.task == "smollm" else 0
        self.results = {}  # for each goal: the model of compress, its score and its report
        self.peers = {}  # for each goal and peer: its model and its score
        timing.head("Goal", "Contender", "Multiply-adds", "Speed-up", "Score", "Seconds")
        self.dense_score = task.score(task.dense)
        timing.row("-", "dense", "1.000", "1.00×", self.dense_score, "-")

    def share_of(self, model):
        return multiply_adds(model, self.task.example) / self.total

    def row(self, label, contender, model, seconds):
        share = f"{self.share_of(model):.3f}"
        speedup, score = speedups(self.task, [model], self.options.rounds)[model], self.task.score(model)
        timing.row(label, contender, share, speedup, score, f"{seconds:.0f}")
        return score

    def recovered(self, label, contender, model, batches, steps, seconds):
        model = copy.deepcopy(model)
        _, more = clocked(regrow.recover, model, self.task.dense, batches, steps, progress=False)
        self.row(label, contender, model, seconds + more)

    def compress(self, label, goal):
        """Print the rows of ``compress``, and return its share of the multiply-adds, if it gave a model."""
        task, options, name = self.task, self.options, "compress"
        settings = goal | ({} if options.steps is None else {"steps": options.steps})
        start = time.perf_counter()
        try:
            small, report = regrow.compress(
                task.dense, task.batches, **settings, portable=options.portable, progress=False
            )
        except regrow.CompressionError as error:
            small, report, name = error.model, error.report, f"compress, which raised {described(error)}"
        seconds = time.perf_counter() - start
        if small is None:
            timing.row(label, name, "-", "-", "-", f"{seconds:.0f}")
            return None
        self.results[label] = small, self.row(label, name, small, seconds), report
        if "compress+recover" in options.contenders:
            self.recovered(label, "compress+recover", small, task.further or task.batches, FURTHER_STEPS, seconds)
        return self.share_of(small)

    def magnitude(self, label, share):
        task, steps = self.task, self.options.steps
        model, seconds = clocked(by_magnitude, task.dense, task.example, share)
        self.row(label, "magnitude", model, seconds)
        if "magnitude+recover" in self.options.contenders:
            steps = inspect.signature(regrow.compress).parameters["steps"].default if steps is None else steps
            self.recovered(label, "magnitude+recover", model, task.batches, steps, seconds)

    def peer(self, label, contender, share):
        try:
            model, seconds = clocked(by_peer, self.task.dense, self.task.example, share, contender != "peer")
            self.peers[label, contender] = model, self.row(label, contender, model, seconds)
        except Exception as error:
            timing.row(label, contender, "-", "-", described(error), "-")

    def add(self, goal):
        contenders = set(self.options.contenders)
        share = self.head + goal * (1 - self.head) if goal < 1 else None
        label = f"{goal:g}{' of the blocks' * bool(self.head)}" if share else f"{goal:g}×"
        if "compress" in contenders:
            share = self.compress(label, {"multiply_adds": share} if share else {"speedup": goal}) or share
        if share is None:
            return
        if contenders.intersection(MAGNITUDE):
            self.magnitude(label, share)
        for contender in sorted(contenders.intersection(PEERS)):
            self.peer(label, contender, share)

    def in_each_runtime(self):
        """Time every model in one run, and draw the picture if one is asked for."""
        task, rows = self.task, {}
        for label, (model, score, *_) in {"dense": (task.dense, self.dense_score), **self.results}.items():
            rows[model] = label, "torch", score
            forms = {f"ONNX Runtime, {dtype}": one for dtype, one in exported(model, task.batches[0]).items()}
            for runtime, form in (forms | {"frozen": regrow.freeze(model, task.batches[0])}).items():
                rows[form] = label, runtime, task.score(form)
        rows |= {model: (label, peer, score) for (label, peer), (model, score) in self.peers.items()}
        ratios = speedups(task, list(rows), self.options.rounds)
        timing.head("Goal", "Form", "Score", "Speed-up over dense float32 in torch")
        for model, cells in rows.items():
            timing.row(*cells, ratios[model])
        if self.options.picture:
            draw([(*cells, ratios[model]) for model, cells in rows.items()], self.options.picture)


def described(error):
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def read_options(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--goals", nargs="+", type=float)
    parser.add_argument("--contenders", nargs="+", choices=["compress", "compress+recover", *MAGNITUDE, *PEERS, "onnx"])
    parser.add_argument("--steps", type=int, help="of the recovery in compress")
    parser.add_argument("--portable", action="store_true")
    parser.add_argument("--validation", action="store_true", help="score on neither the calibration nor the test data")
    parser.add_argument("--rounds", type=int, default=15, help="of timing; with 0, nothing is timed")
    parser.add_argument("--picture", type=Path, help="for distilbert: where to draw accuracy against speed")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args(argv)
    goals, steps, contenders = DEFAULTS[options.task]
    options.goals, options.contenders = options.goals or goals, options.contenders or contenders
    options.steps = steps if options.steps is None else options.steps
    if others := [one for one in options.contenders if one not in (*contenders, "compress+recover")]:
        parser.error(f"{options.task} has no contender {others[0]}")
    if "compress+recover" in options.contenders:
        options.contenders = ["compress", *options.contenders]
    if any(goal <= 0 or goal == 1 for goal in options.goals):
        parser.error("a goal is a speed-up above 1, or a share of the multiply-adds between 0 and 1")
    if max(options.goals) > 1 and "compress" not in options.contenders and set(options.contenders) != {"onnx"}:
        parser.error("without compress, give --goals as shares of the multiply-adds")
    return options


def main(argv=None):
    options = read_options(argv)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    timing.start(options.threads)
    print(f"{options.task}, scored on its {'validation' if options.validation else 'test'} data")
    comparison = Comparison(TASKS[options.task](options.data, options.validation), options)
    for goal in options.goals:
        comparison.add(goal)
    for label, (_, _, report) in comparison.results.items():
        print(f"\nThe report for {label}:\n{report}", flush=True)
    if "onnx" in options.contenders:
        comparison.in_each_runtime()


if __name__ == "__main__":
    main()
