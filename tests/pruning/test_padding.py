"""Positions that a batch marks as padding count for nothing."""

import copy

import pytest
import torch
from torch import nn

from regrow.stateful import prune

pytestmark = pytest.mark.filterwarnings("error::regrow.pure.SparsityWarning")
LENGTHS = torch.tensor([8, 3, 5, 3, 8, 5, 0, 8])
REAL = torch.arange(8) < LENGTHS[:, None]


def assert_pruned_alike(model, with_padding, without):
    expected = copy.deepcopy(model.double())
    prune(expected, 0.5, without)
    prune(model, 0.5, with_padding)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))
        self.last = nn.Linear(4, 4)

    def forward(self, x, attention_mask=None):
        rows = x.flatten(0, 1)
        output = torch.zeros_like(rows)
        for expert, chosen in zip(self.experts, (rows[:, 0] > 0, rows[:, 0] <= 0), strict=True):
            output[chosen] = expert(rows[chosen])
        return self.last(output)


@pytest.mark.parametrize("mask", [REAL, REAL.flip(1).long(), REAL.double().log()], ids=["right", "left", "additive"])
def test_experts_get_no_padding_from_a_mask_that_is_passed_by_position(mask):
    x, real = torch.randn(8, 8, 4).double(), REAL if mask.is_floating_point() else mask.bool()
    by_length = real.sum(1).argsort(stable=True)  # rows that are padded alike run together, and the last are held out
    x, mask, real = x[by_length], mask[by_length], real[by_length]
    assert_pruned_alike(Experts(), [(x, mask)], x[real][None])


@pytest.mark.parametrize(
    "labels", [torch.arange(64).view(8, 8), torch.where(REAL, 0, -100), LENGTHS], ids=["tokens", "ignored", "classes"]
)
def test_labels_in_the_place_of_the_mask_are_refused(labels):
    model = Experts()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=r"'attention_mask' integers other than 0 and 1.*\(ids, labels\)"):
        prune(model, 0.5, [(torch.randn(8, 8, 4), labels)])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor is True")
@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_transformer_with_as_many_rows_as_positions(batch_first):
    def laid_out(x):
        return x if batch_first else x.transpose(0, 1)

    source, target = torch.randn(2, 8, 8, 4).double()
    causal, real_target = torch.ones(8, 8, dtype=torch.bool).triu(1), REAL.roll(1, 0)
    batch = {"src": laid_out(source), "tgt": laid_out(target), "tgt_mask": causal, "tgt_key_padding_mask": ~real_target}
    batch |= {"src_key_padding_mask": ~REAL, "memory_key_padding_mask": ~REAL}
    without = [
        (laid_out(source[row, None, :n]), laid_out(target[row, None, :m]), None, causal[:m, :m])
        for row, (n, m) in enumerate(zip(LENGTHS, LENGTHS.roll(1), strict=True))
        if n and m
    ]
    assert_pruned_alike(nn.Transformer(4, 2, 1, 1, 8, batch_first=batch_first), batch, without)


def test_a_model_that_takes_one_length_only_gets_whole_batches_whose_padding_is_not_counted():
    class Fixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x, attention_mask):
            return self.second(self.first(x.view(-1, 8, 4)).tanh().flatten(0, 1))

    x = torch.randn(8, 8, 4).double()
    assert_pruned_alike(Fixed(), [(x, REAL)], [(x[REAL], None)])


def test_padding_is_no_sample():
    x = torch.randn(8, 8, 4)
    with pytest.raises(ValueError, match="only padding"):
        prune(Experts(), 0.5, [(x, REAL * 0)])
    with pytest.raises(ValueError, match="too little calibration data"):
        prune(Experts(), 0.5, [(x[1:2], REAL[1:2])])
