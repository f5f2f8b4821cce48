"""Prune a text encoder, a ResNet and a language model by ``admm`` and by ``guided``, with little data and with much.

    python -m tests.benchmarks.one_shot_models --sst2 FOLDER --pictures FOLDER --text wiki.test.raw

``--sst2`` has ``train.tsv``, which calibrates, and ``dev.tsv``, each with lines ``text<TAB>label``. ``--pictures`` has
one JPEG of each ImageNet class, whose sorted names are in the order of the labels: even classes calibrate, and the odd
ones are the test. Of ``--text``, rows spread over the second half calibrate, and 8 rows of the first half are the test.
A model whose data is not given is left out.
"""

import argparse
import copy
from pathlib import Path

import torch
import transformers as tf

from regrow.stateful import prune
from regrow.stateful.model.transformers.language_models import batches_of, perplexity
from tests.benchmarks import timing
from tests.benchmarks.compress_tasks import (
    ENCODER,
    LANGUAGE_MODEL,
    RESNET,
    classifier_scores,
    halves,
    picture_batches,
    sentence_batches,
    sentence_scores,
    sentences,
    spread,
)


def encoder(folder):
    tokenizer = tf.AutoTokenizer.from_pretrained(ENCODER)
    dense = tf.AutoModelForSequenceClassification.from_pretrained(ENCODER)
    train, scores = sentences(folder / "train.tsv"), sentence_scores(dense, tokenizer, sentences(folder / "dev.tsv"))
    data = {f"{count} sentences": sentence_batches(tokenizer, spread(train, count), 256) for count in (64, 512)}
    return dense, data, scores


def resnet(folder):
    dense = tf.AutoModelForImageClassification.from_pretrained(RESNET)
    paths = sorted(folder.glob("*.JPEG"))
    scores = classifier_scores(dense, picture_batches(paths[1::2]), torch.arange(1, len(paths), 2))
    return dense, {f"{count} pictures": picture_batches(spread(paths[::2], count)) for count in (8, 128)}, scores


def language_model(path):
    dense = tf.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    first, second = halves(path)
    test = torch.stack(spread(first, 8))
    data = {f"{count * 256:,} tokens": batches_of(torch.stack(spread(second, count))) for count in (4, 32)}
    return dense, data, lambda model: f"perplexity {perplexity(model, test):.1f}"


# With each, its name and its config. Eight pictures are too few samples for the ResNet's head.
MODELS = {
    "sst2": (encoder, "DistilBERT", {"sparsity": 0.8}),
    "pictures": (resnet, "ResNet-50", {"sparsity": 0.7, "exclude": "classifier.*"}),
    "text": (language_model, "SmolLM2-135M", {"sparsity": 0.6}),
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option in MODELS:
        parser.add_argument(f"--{option}", type=Path)
    parser.add_argument("--methods", nargs="+", default=["admm", "guided"])
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args(argv)
    timing.start(options.threads)
    timing.head("Model", "Calibration", "Dense", *options.methods)
    for option, (load, name, config) in MODELS.items():
        if getattr(options, option) is None:
            continue
        dense, data, scores = load(getattr(options, option))
        for amount, batches in data.items():
            results = []
            for method in options.methods:
                model = copy.deepcopy(dense)
                prune(model, {**config, "method": method}, batches, progress=False)
                results.append(scores(model))
            timing.row(f"{name} at {config['sparsity']:.0%}", amount, scores(dense), *results)


if __name__ == "__main__":
    main()
