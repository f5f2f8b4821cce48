"""``prune`` on architectures of Transformers, made from tiny configs."""

import copy
from functools import partial

import pytest
import torch
import transformers as tf
from torch.nn.utils.rnn import pad_sequence

from regrow.stateful import prune
from regrow.stateful.pruning import survey
from tests.stacks.gpt2 import tiny_gpt2

pytestmark = pytest.mark.filterwarnings("error::regrow.pure.SparsityWarning")
SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}


def tokens(length=8):
    return torch.randint(3, 32, (6, length))


def gpt2_with_a_filled_cache():
    model = tiny_gpt2()
    with torch.no_grad():
        return model, {"input_ids": tokens(), "past_key_values": model(tokens(4), use_cache=True).past_key_values}


def llama():
    mask = torch.arange(8) < torch.randint(5, 9, (6, 1))
    batch = {"input_ids": tokens(), "attention_mask": mask, "output_hidden_states": True}
    return tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES, num_key_value_heads=1)), batch


def t5():
    config = tf.T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2)
    config.decoder_start_token_id = 0
    return tf.T5ForConditionalGeneration(config), {"input_ids": tokens(), "decoder_input_ids": tokens(5)}


def albert():
    return tf.AlbertForMaskedLM(tf.AlbertConfig(**SIZES, embedding_size=8)), {"input_ids": tokens()}


def resnet():
    config = tf.ResNetConfig(num_channels=1, embedding_size=4, hidden_sizes=[8, 16], depths=[2, 2])
    return tf.ResNetForImageClassification(config), {"pixel_values": torch.randn(10, 1, 16, 16)}


@pytest.mark.parametrize("make", [gpt2_with_a_filled_cache, llama, t5, albert, resnet])
def test_saved_outputs_give_what_running_every_earlier_block_gives(make, monkeypatch):
    model, batch = make()
    slow = copy.deepcopy(model)
    masks = prune(model, {"sparsity": 0.5, "method": "sparsegpt"}, [batch, batch])["init_method"]
    assert not any("lm_head" in name or "predictions.decoder" in name for name in masks)
    assert all(torch.equal(model.get_parameter(name) != 0, mask) for name, mask in masks.items())

    monkeypatch.setattr(survey, "_is_repeatable", lambda *_: False)
    with pytest.warns(match="running all earlier ones again"):
        prune(slow, {"sparsity": 0.5, "method": "sparsegpt"}, [batch, batch])
    torch.testing.assert_close(model.state_dict(), slow.state_dict())


def padded(rows, side, value=1):
    """The rows as one batch, and its mask. The padding is an ordinary token."""
    pad = partial(pad_sequence, batch_first=True, padding_side=side)
    return pad(rows, padding_value=value), pad([torch.ones_like(row) for row in rows])


def assert_padding_changes_nothing(model, with_padding, without):
    expected = copy.deepcopy(model.double())
    prune(expected, {"sparsity": 0.5, "method": "sparsegpt"}, without)
    prune(model, {"sparsity": 0.5, "method": "sparsegpt"}, with_padding)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-4, atol=1e-5)


def sentences(*lengths):
    return [torch.randint(3, 32, (length,)) for length in lengths * 4]


@pytest.mark.parametrize(
    ("make", "side"), [(tiny_gpt2, "left"), (lambda: tf.BertForMaskedLM(tf.BertConfig(**SIZES)), "right")]
)
def test_the_padding_of_a_decoder_or_an_encoder_counts_for_nothing(make, side):
    rows = sentences(4, 12)
    ids, mask = padded(rows, side)
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids}
    assert_padding_changes_nothing(make(), batch, [torch.stack(rows[::2]), torch.stack(rows[1::2])])


@pytest.mark.parametrize("by_labels", [False, True])
def test_an_encoder_and_a_decoder_of_one_length_each_have_their_own_padding(by_labels):
    sources, targets = sentences(3, 8), sentences(8, 2)
    batch = dict(zip(["input_ids", "attention_mask"], padded(sources, "right"), strict=True))
    key = "labels" if by_labels else "decoder_input_ids"
    batch[key], mask = padded(targets, "right", -100 if by_labels else 1)
    if not by_labels:
        batch["decoder_attention_mask"] = mask
    without = [{"input_ids": torch.stack(sources[at::2]), key: torch.stack(targets[at::2])} for at in (0, 1)]
    assert_padding_changes_nothing(t5()[0], batch, without)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_stacked_experts_are_calibrated_and_the_default_stays_closest_to_the_dense_model(implementation):
    sizes = {**SIZES, "num_hidden_layers": 2, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
    config = tf.Qwen3MoeConfig(**sizes, num_key_value_heads=1, initializer_range=0.2)
    dense = tf.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
    batches, test, errors = [tokens(48), tokens(48)], tokens(48), []
    for method in ("magnitude", "admm", "guided"):
        model = copy.deepcopy(dense)
        prune(model, {"sparsity": 0.5, "method": method, "param_filter": "*.experts.*"}, batches)
        errors.append(float((model(test).logits - dense(test).logits).detach().norm()))
    assert errors == sorted(errors, reverse=True)
