"""Tiny stand-ins for the pretrained models and the data that the manual's code uses."""

import itertools
from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

ENCODER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M"
WORDS = ["[PAD]", "[UNK]", *"abcdefghijklmn"]


def sentences(count):
    return [" ".join(WORDS[index] for index in row) for row in torch.randint(2, len(WORDS), (count, 4))]


def save_pretrained():
    """Into folders of the models' names, which ``from_pretrained`` prefers to the hub."""
    words = Tokenizer(models.WordLevel(dict(zip(WORDS, itertools.count())), "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    inputs = ["input_ids", "attention_mask"]
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", model_input_names=inputs)
    sizes = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    encoder = tf.DistilBertForSequenceClassification(tf.DistilBertConfig(**sizes, hidden_dim=256))
    encoder.classifier.weight.data *= 100
    with torch.no_grad():  # both classes must occur, or no agreement is better than chance
        batch = tokenizer(sentences(256), return_tensors="pt")
        encoder.classifier.bias -= encoder.eval()(**batch).logits.mean(0)
    language_model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes | {"hidden_size": 128}, intermediate_size=128))
    for name, model in {ENCODER: encoder, LANGUAGE_MODEL: language_model}.items():
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)


def given_names():
    """Write the files that the pages read, and return the names that they take as given."""
    for name, count in {"train.tsv": 512, "dev.tsv": 64}.items():
        Path(name).write_text("".join(f"{text}\t{number % 2}\n" for number, text in enumerate(sentences(count))))
    Path("text.txt").write_text(" ".join(sentences(1280)))
    network = nn.Sequential(nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4))
    batches = torch.randn(2048, 8).split(256)
    return {
        "model": network,
        "network": network,
        "batches": batches,
        "loader": [(x, x[:, :4].argmax(1)) for x in batches],
        "sentences": sentences(256),
        "token_batches": torch.randint(len(WORDS), (32, 16)).split(8),
    }
