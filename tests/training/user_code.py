"""A user's model, data and loss. They draw from every global generator, and can end the process at a set moment."""

import io
import os
import random
import signal

import numpy
import torch
from torch import nn

from regrow.stateful.training import Callback


def is_due(moment):
    """``STRIKE=write:2:SIGKILL:0`` kills rank 0 in its second write."""
    name, count, _, rank = os.environ.get("STRIKE", ":::").split(":")
    if name != moment or rank != os.environ.get("RANK", "0"):
        return False
    is_due.calls = getattr(is_due, "calls", 0) + 1
    return is_due.calls == int(count)


def strike():
    os.kill(os.getpid(), getattr(signal, os.environ["STRIKE"].split(":")[2]))


def save_in_two_halves(contents, file, save=torch.save, **options):
    if isinstance(file, io.BytesIO):  # a tensor on its way to another rank
        return save(contents, file, **options)
    buffer = io.BytesIO()
    save(contents, buffer)
    data = buffer.getvalue()
    file.write(data[: len(data) // 2])
    file.flush()
    if is_due("write" if "step" in contents else "model"):
        strike()
    file.write(data[len(data) // 2 :])


if os.environ.get("STRIKE", "").startswith(("write", "model")):
    torch.save = save_in_two_halves


class Net(nn.Module):
    def __init__(self, width=16, noisy=True):
        super().__init__()
        self.first, self.last = nn.Linear(8, width), nn.Linear(width, 3)
        self.between = nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(0.2)) if noisy else nn.Identity()

    def forward(self, inputs):
        if self.training and is_due("step"):
            strike()
        return self.last(self.between(self.first(inputs).tanh()))


class BatchStatistics(nn.Sequential):
    def __init__(self):
        super().__init__(nn.BatchNorm1d(8, track_running_stats=False), nn.Linear(8, 3))


class Jittered(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        inputs, target = super().__getitem__(index)
        return inputs + 0.01 * (random.random() + numpy.random.rand() + torch.rand(8)), target


def blobs(noisy=True):
    inputs = torch.randn(85, 8, generator=torch.Generator().manual_seed(0))
    targets = inputs[:, :3].argmax(1)
    train = Jittered(inputs[:60], targets[:60]) if noisy else (inputs[:60], targets[:60])
    return train, list(zip(inputs[60:], targets[60:].tolist(), strict=True))


def line():
    inputs = numpy.linspace(-1, 1, 80)[:, None]
    return (inputs[::2], 3 * inputs[::2, 0]), (inputs[1::2], 3 * inputs[1::2, 0])


def scaled_loss(outputs, targets, scale=1.0):
    return scale * nn.functional.cross_entropy(outputs, targets)


def make_loss(scale):
    return lambda outputs, targets: scaled_loss(outputs, targets, scale)


class Tagger(nn.Module):
    """Takes keywords and returns its own loss, as a Transformers model does."""

    def __init__(self, width=8):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(5, width), nn.Linear(width, width), nn.Linear(width, 3)

    def forward(self, input_ids, labels=None):
        logits = self.head(self.mix(self.embed(input_ids)).tanh())
        loss = None if labels is None else token_loss(logits, labels)
        return {"loss": loss, "logits": logits}


def token_loss(logits, labels):
    return nn.functional.cross_entropy(logits.transpose(1, 2), labels)


def sentences(ragged=False):
    """Lists of tokens, as a tokenizer gives them. Each has another number of labels, and some have none."""
    rows = torch.randint(5, (48, 3), generator=torch.Generator().manual_seed(0)).tolist()
    examples = [
        {
            "input_ids": row + [0] * (ragged and index % 2),
            "labels": [(row[i] + 1) % 3 if i < index % 4 else -100 for i in range(3)],
        }
        for index, row in enumerate(rows)
    ]
    return examples[:36], examples[36:]


class Counter(Callback):
    """Has state, and stops the run once that reaches ``limit``."""

    def __init__(self, limit=None):
        self.limit, self.count = limit, 0

    def on_train_batch_end(self, trainer, loss):
        self.count += 1
        trainer.log_metrics(count=self.count)
        if self.count == self.limit:
            trainer.stop()

    def on_save_checkpoint(self, trainer, state_dict):
        state_dict["count"] = [self.count]

    def on_load_checkpoint(self, trainer, state_dict):
        (self.count,) = state_dict["count"]


class Misspelled(Callback):
    def on_epoch_end(self, trainer):
        pass


def private_blobs(token):
    if token != "open-sesame":
        raise PermissionError(f"{token} is wrong")
    return blobs()


def broken():
    return 1 / 0
