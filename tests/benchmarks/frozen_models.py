"""Trained models, pruned and frozen: python -m tests.benchmarks.frozen_models TASK DATA [--pruned FILE]

smollm      SmolLM2-135M at 50%: perplexity, and the tokens a second of generate. DATA is wiki.test.raw.
distilbert  DistilBERT at 80%, recovered, beside dense int8 in ONNX Runtime. DATA is the folder of SST-2.
"""

import argparse
import copy
from functools import partial
from pathlib import Path

import torch
import transformers as tf

import regrow
from regrow.stateful import FrozenLayer
from tests.benchmarks import compress_tasks, timing
from tests.benchmarks.compress_onnx import exported

THREADS = (1, 2)
PROMPT, NEW_TOKENS = 16, 32
STEPS = 200


def pruned(task, sparsity, further, file):
    """The pruned model, recovered if there are ``further`` batches. It is kept in ``file``, if that is given."""
    model = copy.deepcopy(task.dense)
    if file and file.exists():
        model.load_state_dict(torch.load(file))
        return model
    regrow.prune(model, sparsity, task.batches, progress=False)
    if further:
        regrow.recover(model, task.dense, further, STEPS, progress=False)
    if file:
        torch.save(model.state_dict(), file)
    return model


def table(task, models, run, columns, cells, rounds):
    """``models`` has, for each name, a model for each number of threads. ``cells`` takes a time and the first's."""
    runs = {}
    for name, by_threads in models.items():
        for count in THREADS:
            runs |= timing.on_threads({name: partial(run, by_threads[count])}, [count])
    seconds = timing.medians(runs, rounds) if rounds else None
    timing.head("Model", "Layers in int8", "Score", *(f"{columns}, {count} thread(s)" for count in THREADS))
    for name, by_threads in models.items():
        model, first = by_threads[1], next(iter(models))
        layers = model.modules() if isinstance(model, torch.nn.Module) else []
        in_int8 = sum(isinstance(one, FrozenLayer) and ", int8," in repr(one) for one in layers)
        speeds = [cells(seconds[count, name], seconds[count, first]) if seconds else "-" for count in THREADS]
        timing.row(name, in_int8 or "-", task.score(model), *speeds)


def on_any_threads(task, sparse, label, example):
    models = {"Dense, frozen": regrow.freeze(task.dense, example), f"{label}, masked": sparse}
    models = {"Dense": task.dense, **models, f"{label}, frozen": regrow.freeze(sparse, example)}
    return {name: dict.fromkeys(THREADS, model) for name, model in models.items()}


def smollm(data, options):
    task = compress_tasks.smollm(data)
    models = on_any_threads(task, pruned(task, 0.5, None, options.pruned), "50%", task.example)
    prompt = task.timed[0]["input_ids"][:1, :PROMPT]
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}

    def cells(seconds, dense):
        return f"{NEW_TOKENS / seconds:.1f} ({timing.times(dense / seconds)})"

    table(task, models, lambda model: model.generate(prompt, **settings), "Tokens a second", cells, options.rounds)


def distilbert(folder, options):
    task, tokenizer = compress_tasks.distilbert(folder), tf.AutoTokenizer.from_pretrained(compress_tasks.ENCODER)
    rows = compress_tasks.spread(compress_tasks.sentences(folder / "train.tsv"), 16 * (STEPS + 8))
    further = compress_tasks.sentence_batches(tokenizer, sorted(rows, key=lambda row: len(row[0].split())), 16)
    models = on_any_threads(task, pruned(task, 0.8, further, options.pruned), "80%, recovered", task.batches[0])
    peer = {}
    for count in THREADS:
        torch.set_num_threads(count)
        peer[count] = exported(task.dense, task.batches[0])["int8"]
    models = {"Dense, int8 in ONNX Runtime": peer, **models}
    singles = compress_tasks.sentence_batches(tokenizer, compress_tasks.sentences(folder / "dev.tsv")[:16], 1)
    for label, batches in (("batches of 32", task.timed), ("single sentences", singles)):

        def run(model, batches=batches):
            return [model(**batch) for batch in batches]

        table(task, models, run, f"Speed-up on {label}", lambda own, peer: timing.times(peer / own), options.rounds)
        task.score = lambda model: "as above"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["smollm", "distilbert"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--pruned", type=Path, help="a file that keeps the pruned weights for the next run")
    parser.add_argument("--rounds", type=int, default=5, help="of timing; with 0, nothing is timed")
    options = parser.parse_args(argv)
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    timing.start()
    with torch.no_grad():
        {"smollm": smollm, "distilbert": distilbert}[options.task](options.data, options)


if __name__ == "__main__":
    main()
