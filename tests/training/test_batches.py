"""Dict batches, accumulation and mixed precision in the trainer."""

import copy
from collections import UserDict, namedtuple
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from regrow.stateful import sparsify, to_sparse_layers
from regrow.stateful.training import Callback, Checkpoint, OptimizerCallback, Trainer
from regrow.stateful.training.batches import split_batch
from regrow.stateful.training.models import mse

from .runs import RIGL, assert_equal
from .test_trainer import LOADERS, LOSS, StopAt, seed_the_rest
from .user_code import Net, Tagger, blobs, sentences, token_loss

INPUTS, TARGETS = blobs(noisy=False)[0]
TOKENS = {key: torch.tensor([example[key] for example in sentences()[0]]) for key in ("input_ids", "labels")}


def pairs(size, dtype=torch.float32):
    return DataLoader(TensorDataset(INPUTS.to(dtype), TARGETS), size)


def dicts(size, rows=slice(None)):
    parts = zip(*(value[rows].split(size) for value in TOKENS.values()), strict=True)
    return [UserDict(zip(TOKENS, part, strict=True)) for part in parts]  # as a BatchEncoding is


def make(model, loss=LOSS, *callbacks, layers=False, optimizer=torch.optim.SGD, seed=0, **options):
    torch.manual_seed(seed)
    model, config = model(), RIGL | {"seed": 0}
    if layers:
        assert to_sparse_layers(model, config, force=True).converted
    sparse = sparsify(model, optimizer(model.parameters(), lr=0.1), config)
    return Trainer(model, loss, [OptimizerCallback(sparse), *callbacks], **options)


def quiet():
    return Net(noisy=False)


def assert_close_runs(ours, theirs):
    assert ours.step == theirs.step and ours.optimizer.sparsity_optimizer.updates > 0
    assert_equal(ours.optimizer.masks(), theirs.optimizer.masks())
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())
    assert ours.metrics == pytest.approx(theirs.metrics)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (LOSS, {"clip_grad_norm": 0.1}),
        (LOSS, {"layers": True}),
        (LOSS, {"optimizer": lambda params, lr: torch.optim.LBFGS(params, lr, max_iter=2)}),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 2.0]).double(), ignore_index=0), {}),
    ],
)
def test_accumulation_equals_the_large_batch(loss, options):
    """Of 60 examples, the last step has 8 + 4 in place of three batches of 8."""
    ours, theirs = (make(lambda: quiet().double(), loss, accumulate=count, **options) for count in (3, 1))
    ours.fit(pairs(8, torch.float64), epochs=3)
    theirs.fit(pairs(24, torch.float64), epochs=3)
    assert ours.step == 9
    assert_close_runs(ours, theirs)


def test_token_labels_are_weighed_by_their_number_with_either_loss():
    ours, theirs = make(lambda: Tagger().double(), None, accumulate=9), make(lambda: Tagger().double(), token_loss)
    ours.fit(dicts(1), dicts(1), epochs=2)
    theirs.fit(dicts(9), dicts(36), epochs=2)
    assert_close_runs(ours, theirs)
    output, counted = ours.model(**TOKENS), TOKENS["labels"] != -100
    accuracy = (output["logits"].argmax(2) == TOKENS["labels"])[counted].double().mean()
    assert ours.validate(dicts(5)) == pytest.approx(
        {"val_loss": output["loss"].item(), "val_accuracy": accuracy.item()}
    )
    with pytest.raises(ValueError, match="only labels that the loss ignores"):
        ours.validate(dicts(1)[:1])


def test_labels_that_repeat_the_tokens_are_predicted_one_position_ahead():
    class CountsUp(nn.Module):
        def forward(self, input_ids, labels):
            logits = 5.0 * nn.functional.one_hot(input_ids + 1, 6)
            return SimpleNamespace(loss=token_loss(logits[:, :-1], labels[:, 1:]), logits=logits)

    tokens, labels = torch.tensor([[0, 1, 2, 3], [1, 4, 0, 0]]), torch.tensor([[0, 1, 2, 3], [1, 4, -100, -100]])
    found = Trainer(CountsUp()).validate([{"input_ids": tokens[[row]], "labels": labels[[row]]} for row in (0, 1)])
    assert found == pytest.approx({"val_loss": CountsUp()(tokens, labels).loss.item(), "val_accuracy": 3 / 4})


def test_a_dict_without_labels_goes_to_the_loss_whole_and_a_missing_loss_is_named():
    batch = {"input": torch.tensor([[1.0, -3.0]])}
    found = Trainer(nn.ReLU(), lambda output, whole: (output - whole["input"]).sum()).validate([batch])
    assert found == {"val_loss": 3.0}
    with pytest.raises(ValueError, match="must return one, but its Tensor holds none.*has 'input'"):
        Trainer(nn.ReLU()).validate([batch])


def test_a_newcomers_mistakes_are_named():
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="needs labels under one of the keys 'labels', .* has 'input', 'y'"):
        Trainer(model, nn.CrossEntropyLoss()).validate([{"input": torch.ones(1, 2), "y": torch.tensor([0])}])
    with pytest.raises(ValueError, match="OptimizerCallback"):
        Trainer(model, torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match="more than one OptimizerCallback"):
        Trainer(model, callbacks=[OptimizerCallback(), OptimizerCallback()])
    for loss in (nn.MSELoss(reduction="sum"), partial(nn.functional.mse_loss, reduction="sum")):
        with pytest.raises(ValueError, match="reduction 'sum'"):
            Trainer(model, loss)


@pytest.mark.parametrize("name", ["on_train_epoch_end", "tear_down", "onFitEnd", "state_dict"])
def test_a_method_that_would_never_be_called_is_refused(name):
    model, patched = nn.Linear(2, 2), Callback()
    setattr(patched, name, lambda trainer: None)
    for callback in (type("Mine", (Callback,), {name: lambda self: None})(), patched):
        with pytest.raises(ValueError, match=f"{name} is not a hook.*on_step_end"):
            Trainer(model, callbacks=[callback])
    Trainer(model, callbacks=[type("Mine", (Callback,), {"on_cpu": True, "_on_best": lambda self: None})()])


def test_without_class_labels_a_batch_counts_by_its_rows_if_they_show():
    rows, boxes = torch.ones(3, 2), [{"boxes": torch.ones(7, 4)}]
    batches = [{"name": "a", "x": UserDict(y=rows)}, (rows, boxes), ([rows], boxes)]
    assert [split_batch(batch, LOSS).weight() for batch in batches] == [3, 3, 1]


def test_nested_tensors_move_to_the_device():
    pair, x = namedtuple("pair", "a b"), torch.ones(1)
    batch = split_batch(UserDict(x=[UserDict(y=pair(x, "text"))], label=(x,)), LOSS).to(torch.device("meta"))
    moved = batch.inputs.kwargs["x"][0]["y"]
    assert moved.a.is_meta and moved.b == "text" and batch.targets[0].is_meta


class Noisy:
    """A loader with no length, which draws a random number as it ends."""

    def __iter__(self):
        yield from LOADERS["shuffled"]()
        torch.rand(1)


@pytest.mark.parametrize("loader", [LOADERS["own generator"], Noisy])
@pytest.mark.parametrize("stop", [2, 3])
def test_accumulation_in_float16_resumes_bit_for_bit(loader, stop):
    def run(*callbacks, seed=0):
        trainer = make(Net, lambda *pair: 40 * LOSS(*pair), *callbacks, seed=seed, accumulate=2, precision="float16")
        seed_the_rest(seed)
        if seed:
            trainer.load_checkpoint("checkpoint.pt")
        trainer.fit(loader(), steps=7)
        return trainer

    unbroken = run()
    assert run(StopAt(stop), Checkpoint("checkpoint.pt")).metrics["loss_scale"] < 2**16
    resumed = run(seed=1)
    assert_equal(resumed.model.state_dict(), unbroken.model.state_dict())
    assert resumed.metrics == unbroken.metrics
    torch.save(torch.load("checkpoint.pt") | {"grad_scaler": {"scale": "large"}}, "checkpoint.pt")
    with pytest.raises(ValueError, match="checkpoint.pt: its 'grad_scaler' is damaged"):
        resumed.load_checkpoint("checkpoint.pt")


@pytest.mark.parametrize("layers", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_is_the_plain_loop_at_a_scale_that_fits(dtype, layers):
    """The third step, where RigL grows by the dense gradient, overflows float16 at the first scale."""
    factors = [1, 1, 300, 1, 1]

    def loss(outputs, targets):
        return factors[ours.step] * LOSS(outputs.to(dtype), targets)

    class Scales(Callback):
        def on_train_batch_end(self, trainer, loss):
            scales.append(trainer.metrics.get("loss_scale", 1))

    scales = []
    ours, theirs = (
        make(quiet, loss, Scales(), layers=layers, precision=dtype, clip_grad_norm=1),
        make(quiet, layers=layers),
    )
    first = ours.optimizer.masks()
    ours.fit(pairs(12), epochs=1)
    assert dtype == torch.bfloat16 or scales[2] < scales[1]
    for (inputs, targets), factor, scale in zip(pairs(12), factors, scales, strict=True):
        theirs.optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            value = factor * LOSS(theirs.model(inputs).to(dtype), targets)
        (scale * value).backward()
        for param in theirs.model.parameters():
            param.grad /= scale
        nn.utils.clip_grad_norm_(theirs.model.parameters(), 1)
        theirs.optimizer.step()
    assert_equal(ours.model.state_dict(), theirs.model.state_dict())
    for name, mask in ours.optimizer.masks().items():
        assert mask.sum() == first[name].sum() and not torch.equal(mask, first[name])
        assert not ours.model.get_submodule(name.split(".")[0]).weight[~mask].any()


@pytest.mark.parametrize("spoil", [lambda loss: loss * torch.nan, lambda loss: loss + (0 * loss).sqrt()])
def test_a_float16_step_that_no_scale_mends_is_skipped(spoil, caplog):
    trainer = make(quiet, lambda *pair: spoil(LOSS(*pair)), precision="float16")
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.fit(pairs(12), steps=3)
    assert_equal(trainer.model.state_dict(), before)
    assert (trainer.metrics["loss_scale"], trainer.optimizer.sparsity_optimizer.updates) == (2**16, 0)
    assert ["skips such steps" in record.getMessage() for record in caplog.records] == [True]


def test_float16_weights_are_refused_and_regression_targets_are_not_rounded():
    with pytest.raises(ValueError, match="'first.weight' is float16"):
        make(lambda: quiet().half(), precision="float16").fit(pairs(12), steps=1)
    assert mse()(torch.tensor([1024.0]).bfloat16(), torch.tensor([1025.0])) == 1


def test_clipping_leaves_out_parameters_that_are_not_trained():
    model = quiet()
    before = model.last.bias.detach().clone()
    callbacks = [OptimizerCallback(torch.optim.SGD([model.last.bias], lr=1))]
    Trainer(model, LOSS, callbacks, clip_grad_norm=0.01, precision="float16").fit(pairs(12), steps=1)
    assert (model.last.bias - before).norm().item() == pytest.approx(0.01, rel=1e-3)


def train_on_a_share(rank=0, ranks=1):
    """Return a run's results, and how often the ranks averaged their gradients."""
    trainer = make(lambda: Tagger().double(), None, layers=True, accumulate=3)
    synced = []

    def note(module, *_):
        if isinstance(module, nn.parallel.DistributedDataParallel) and module.training:
            synced.append(module.require_backward_grad_sync)

    with nn.modules.module.register_module_forward_pre_hook(note):
        trainer.fit(*[dicts(4 // ranks, slice(rank, None, ranks))] * 2, epochs=2)
    return trainer.model.state_dict(), trainer.metrics, synced


def train_on_this_rank():
    rank = torch.distributed.get_rank()
    overflowing = make(quiet, lambda *pair: LOSS(*pair) * (1 if rank else 500), accumulate=2, precision="float16")
    overflowing.fit(list(pairs(6))[rank::2], steps=4)
    return train_on_a_share(rank, 2), (overflowing.model.state_dict(), overflowing.metrics)


@pytest.mark.slow
def test_two_ranks_accumulate_as_one_process_and_communicate_once_a_step():
    from tests.stacks.ranks import on_ranks

    (_, first), ((weights, metrics, synced), second) = on_ranks(2, train_on_this_rank)
    torch.testing.assert_close((weights, metrics), train_on_a_share()[:2])
    assert synced == [False, False, True] * 6
    assert_equal(first, second)  # in float16, where only the first rank's own gradient overflows
    assert second[1]["loss_scale"] < 2**10
