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

import numpy as np
import torch
import transformers as tf
from PIL import Image, ImageOps
from torch.nn import functional

from regrow.stateful import prune
from regrow.stateful.model.transformers.language_models import batches_of, perplexity, token_rows
from tests.benchmarks import timing

ENCODER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "microsoft/resnet-50"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"


def spread(items, count):
    return [items[index * len(items) // count] for index in range(count)]


def classifier_scores(dense, batches, labels):
    """A function that gives a model's accuracy, and the mean KL divergence of its classes from the dense model's."""

    @torch.no_grad()
    def predict(model):
        return torch.cat([model(**batch).logits for batch in batches]).log_softmax(1)

    expected = predict(dense)

    def scores(model):
        found = expected if model is dense else predict(model)
        divergence = functional.kl_div(found, expected, reduction="batchmean", log_target=True)
        return f"{100 * (found.argmax(1) == labels).float().mean():.1f}% (KL {divergence:.3f})"

    return scores


def sentences(path):
    return [line.rsplit("\t", 1) for line in path.read_text(encoding="utf-8").splitlines()]


def encoder(folder):
    tokenizer = tf.AutoTokenizer.from_pretrained(ENCODER)
    dense = tf.AutoModelForSequenceClassification.from_pretrained(ENCODER)

    def batches(rows, size):
        texts = [text for text, _ in rows]
        starts = range(0, len(texts), size)
        return [tokenizer(texts[start : start + size], padding=True, return_tensors="pt") for start in starts]

    train, test = sentences(folder / "train.tsv"), sorted(sentences(folder / "dev.tsv"), key=lambda row: len(row[0]))
    scores = classifier_scores(dense, batches(test, 32), torch.tensor([int(label) for _, label in test]))
    return dense, {f"{count} sentences": batches(spread(train, count), 256) for count in (64, 512)}, scores


def picture(path):
    with Image.open(path) as image:
        square = ImageOps.fit(image.convert("RGB"), (256, 256), Image.Resampling.BICUBIC).crop((16, 16, 240, 240))
    pixels = torch.from_numpy(np.array(square)) / 255
    return ((pixels - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])).permute(2, 0, 1)


def picture_batches(paths):
    return [{"pixel_values": part} for part in torch.stack([picture(path) for path in paths]).split(8)]


def resnet(folder):
    dense = tf.AutoModelForImageClassification.from_pretrained(RESNET)
    paths = sorted(folder.glob("*.JPEG"))
    scores = classifier_scores(dense, picture_batches(paths[1::2]), torch.arange(1, len(paths), 2))
    return dense, {f"{count} pictures": picture_batches(spread(paths[::2], count)) for count in (8, 128)}, scores


def language_model(path):
    dense = tf.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    rows = token_rows(tf.AutoTokenizer.from_pretrained(LANGUAGE_MODEL), path.read_text(encoding="utf-8"), 256)
    first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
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
