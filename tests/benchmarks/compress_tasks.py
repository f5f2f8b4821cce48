"""Trained models, each with unlabelled batches and a score, for ``compress`` and ``one_shot_models``.

``TASKS[name](data, validation)`` gives a :class:`Task`. With ``validation``, its score is taken on a small set that
shares nothing with the calibration or the test.
"""

import re
import wave
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import transformers as tf
from PIL import Image, ImageOps
from torch import nn
from torch.nn import functional

from regrow.stateful.model.transformers.language_models import batches_of, perplexity
from tests.helpers import token_rows

ENCODER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET = "microsoft/resnet-50"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
VIT = "google/vit-base-patch16-224"
WHISPER = "openai/whisper-tiny"
T5 = "google-t5/t5-small"

SAMPLE_RATE = 16_000


@dataclass
class Task:
    dense: nn.Module
    batches: list[dict]  # to calibrate on
    score: Callable[[nn.Module], str]
    timed: list[dict]  # of the scored data, batched like ``batches``
    further: list[dict] | None = None  # to recover on, if not ``batches``

    @property
    def example(self):
        """The first row of the first batch."""
        return {name: value[:1] if torch.is_tensor(value) else value for name, value in self.batches[0].items()}


def spread(items, count):
    return [items[index * len(items) // count] for index in range(count)]


def divided(items, count):
    """``spread(items, count)``, and the other items."""
    chosen = set(spread(range(len(items)), count))
    return spread(items, count), [item for index, item in enumerate(items) if index not in chosen]


def pieces(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def classifier_scores(dense, batches, labels):
    """A function that gives a model's accuracy, and the mean KL divergence of its classes from the dense model's."""

    @torch.no_grad()
    def predict(model):
        return torch.cat([model(**batch).logits for batch in batches]).log_softmax(1)

    expected = cache(lambda: predict(dense))

    def scores(model):
        found = expected() if model is dense else predict(model)
        divergence = functional.kl_div(found, expected(), reduction="batchmean", log_target=True)
        return f"{100 * (found.argmax(1) == labels).float().mean():.1f}% (KL {divergence:.3f})"

    return scores


def sentences(path):
    return [line.rsplit("\t", 1) for line in path.read_text(encoding="utf-8").splitlines()]


def sentence_batches(tokenizer, rows, size):
    return [
        dict(tokenizer([text for text, _ in part], padding=True, return_tensors="pt")) for part in pieces(rows, size)
    ]


def sentence_scores(dense, tokenizer, rows):
    rows = sorted(rows, key=lambda row: len(row[0]))
    labels = torch.tensor([int(label) for _, label in rows])
    return classifier_scores(dense, sentence_batches(tokenizer, rows, 32), labels)


def distilbert(folder, validation=False):
    tokenizer = tf.AutoTokenizer.from_pretrained(ENCODER)
    dense = tf.AutoModelForSequenceClassification.from_pretrained(ENCODER)
    calibration, others = divided(sentences(folder / "train.tsv"), 512)
    scored = spread(others, 512) if validation else sentences(folder / "dev.tsv")
    batches, timed = (sentence_batches(tokenizer, rows, 32) for rows in (calibration, spread(scored, 64)))
    return Task(dense, batches, sentence_scores(dense, tokenizer, scored), timed)


def picture(path, side=224, mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225)):
    margin = side // 14
    with Image.open(path) as image:
        square = ImageOps.fit(image.convert("RGB"), (side + 2 * margin,) * 2, Image.Resampling.BICUBIC)
    pixels = torch.from_numpy(np.array(square.crop((margin, margin, margin + side, margin + side)))) / 255
    return ((pixels - torch.tensor(mean)) / torch.tensor(deviation)).permute(2, 0, 1)


def picture_batches(paths, size=8, **settings):
    return [{"pixel_values": part} for part in torch.stack([picture(path, **settings) for path in paths]).split(size)]


def picture_task(dense, paths, calibration, scored, batches_from):
    """``calibration`` and ``scored`` are classes, each of which has its picture in ``paths``."""
    batches, test = (batches_from([paths[label] for label in labels]) for labels in (calibration, scored))
    return Task(dense, batches, classifier_scores(dense, test, torch.tensor(scored)), test[:2])


def resnet(folder, validation=False):
    dense = tf.AutoModelForImageClassification.from_pretrained(RESNET)
    paths = sorted(folder.glob("*.JPEG"))
    calibration, others = divided(range(0, len(paths), 2), 128)
    scored = spread(others, 128) if validation else range(1, len(paths), 2)
    return picture_task(dense, paths, calibration, scored, picture_batches)


def vit(folder, validation=False, side=224, pictures=128):
    def batches_from(paths):
        batches = picture_batches(paths, 4, side=side, mean=0.5, deviation=0.5)
        return [{**batch, "interpolate_pos_encoding": True} for batch in batches]

    dense = tf.AutoModelForImageClassification.from_pretrained(VIT)
    paths = sorted(folder.glob("*.JPEG"))
    calibration, others = divided(range(0, len(paths), 2), pictures)
    scored = spread(others, 48) if validation else spread(range(1, len(paths), 2), 100)
    return picture_task(dense, paths, calibration, scored, batches_from)


def vit128(folder, validation=False):
    """The same model on pictures of 128 pixels a side, for which it was not trained."""
    return vit(folder, validation, 128, 320)


def halves(path):
    """The two halves of a text, as rows of 256 tokens."""
    rows = token_rows(tf.AutoTokenizer.from_pretrained(LANGUAGE_MODEL), path.read_text(encoding="utf-8"), 256)
    return rows[: len(rows) // 2], rows[len(rows) // 2 :]


def smollm(path, validation=False):
    dense = tf.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=torch.float32)
    first, second = halves(path)
    calibration, others = divided(second, 32)
    held_out, others = divided(others, 8)
    scored = torch.stack(held_out) if validation else first[:: len(first) // 8][:8]
    further = [batches_of(row[None])[0] for row in spread(others, 158)]  # for 150 steps, and 8 to be held out

    def score(model):
        return f"perplexity {perplexity(model, scored):,.1f}"

    return Task(dense, batches_of(torch.stack(calibration)), score, batches_of(scored)[:1], further)


def plain_sentences(path):
    """WikiText's different sentences of 8 to 25 words and commas that have no names, numbers or other signs."""
    found = (part.strip() for part in re.split(r" \. |\n", path.read_text(encoding="utf-8")))
    plain = (part for part in found if re.fullmatch(r"[A-Z][a-z]*( ([a-z]+|,)){7,24}", part))
    return [part.replace(" ,", ",") + "." for part in dict.fromkeys(plain)]


def samples_of(path):
    with wave.open(str(path)) as clip:
        if (clip.getframerate(), clip.getnchannels(), clip.getsampwidth()) != (SAMPLE_RATE, 1, 2):
            raise ValueError(f"{path} must have one channel of 16-bit samples at {SAMPLE_RATE} Hz.")
        return np.frombuffer(clip.readframes(clip.getnframes()), np.int16) / 2**15


def word_errors(found, expected):
    """The fewest words to insert, delete or replace that make one list the other."""
    costs = list(range(len(expected) + 1))
    for count, word in enumerate(found, 1):
        before, costs = costs, [count]
        for index, other in enumerate(expected):
            costs.append(min(before[index] + (word != other), before[index + 1] + 1, costs[index] + 1))
    return costs[-1]


def whisper(folder, validation=False):
    dense = tf.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    extractor = tf.AutoFeatureExtractor.from_pretrained(WHISPER)
    tokenizer = tf.AutoTokenizer.from_pretrained(WHISPER, language="en", task="transcribe")
    paths = sorted(folder.glob("*.wav"))
    if len(paths) < 32:
        raise ValueError(f"{folder} has {len(paths)} WAV files, but 32 are needed.")
    calibration, scored = paths[:16], paths[16:20] if validation else paths[20:32]

    def features(clips):
        return extractor(list(map(samples_of, clips)), sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features

    def transcripts(model, inputs):
        settings = {"language": "en", "task": "transcribe", "max_length": 128}
        tokens = [row for part in inputs.split(4) for row in model.generate(part, **settings)]
        return [tokenizer.decode(row, skip_special_tokens=True) for row in tokens]

    def batches_from(inputs):
        tokens = [tokenizer(text, return_tensors="pt").input_ids[:, :-1] for text in transcripts(dense, inputs)]
        pairs = zip(inputs.split(1), tokens, strict=True)
        return [{"input_features": clip, "decoder_input_ids": ids, "use_cache": False} for clip, ids in pairs]

    test = features(scored)
    expected = [tokenizer.normalize(path.with_suffix(".txt").read_text(encoding="utf-8")).split() for path in scored]

    def score(model):
        found = [tokenizer.normalize(text).split() for text in transcripts(model, test)]
        return f"word error rate {sum(map(word_errors, found, expected)) / sum(map(len, expected)):.1%}"

    return Task(dense, batches_from(features(calibration)), score, batches_from(test[:1]))


def t5(path, validation=False):
    dense, tokenizer = tf.AutoModelForSeq2SeqLM.from_pretrained(T5), tf.AutoTokenizer.from_pretrained(T5)
    calibration, others = divided(plain_sentences(path), 160)
    held_out, others = divided(others, 32)
    scored = held_out if validation else spread(others, 96)

    def batches_from(texts):
        """Batches of four sentences of like length, with the dense model's translations as the decoder's inputs."""
        texts = [f"translate English to German: {text}" for text in sorted(texts, key=len)]
        translations = []
        for part in pieces(texts, 32):
            tokens = dense.generate(**tokenizer(part, padding=True, return_tensors="pt"), max_length=80)
            translations += tokenizer.batch_decode(tokens, skip_special_tokens=True)
        for parts in zip(pieces(texts, 4), pieces(translations, 4), strict=True):
            source, target = (tokenizer(part, padding=True, return_tensors="pt") for part in parts)
            shifted = dense.prepare_decoder_input_ids_from_labels(target.input_ids)
            decoder = {"decoder_input_ids": shifted, "decoder_attention_mask": target.attention_mask}
            yield {**source, **decoder, "use_cache": False}, target.input_ids[target.attention_mask.bool()]

    test = list(batches_from(scored))

    @torch.no_grad()
    def score(model):
        losses, matches = [], []
        for batch, tokens in test:
            logits = model(**batch).logits[batch["decoder_attention_mask"].bool()]
            losses.append(functional.cross_entropy(logits, tokens, reduction="none"))
            matches.append(logits.argmax(1) == tokens)
        same = torch.cat(matches).float().mean()
        return f"perplexity {torch.cat(losses).mean().exp():,.2f}, {same:.1%} of next tokens"

    timed = [batch for batch, _ in spread(test, 4)]
    return Task(dense, [batch for batch, _ in batches_from(calibration)], score, timed)


TASKS = {task.__name__: task for task in (distilbert, resnet, smollm, vit, vit128, whisper, t5)}
