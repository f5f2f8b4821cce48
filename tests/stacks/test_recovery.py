"""``recover`` on models of Transformers, with a teacher that Accelerate has offloaded."""

import copy
import re

import accelerate
import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional

from regrow import prune, recover
from tests.benchmarks import recovery
from tests.stacks.gpt2 import tiny_gpt2

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


def pruned(teacher):
    model = copy.deepcopy(teacher)
    prune(model, 0.7)
    return model


def test_a_language_model_learns_the_logits_of_an_offloaded_teacher(tmp_path):
    teacher, rows = tiny_gpt2().eval(), torch.randint(32, (5, 4, 8))
    model, offloaded = pruned(teacher), accelerate.disk_offload(copy.deepcopy(teacher), tmp_path, torch.device("cpu"))
    batches = [{"input_ids": ids, "labels": ids, "output_hidden_states": True} for ids in rows]
    result = recover(model, offloaded, batches, 8, progress=False)
    output, target = (one(rows[-1]).logits.flatten(0, 1) for one in (model, teacher))
    divergence = functional.kl_div(output.log_softmax(-1), target.softmax(-1), reduction="batchmean")
    assert result.loss_after == pytest.approx(divergence.item(), rel=1e-3)
    assert result.step == 8
    assert model.lm_head.weight is model.transformer.wte.weight
    assert all(param.is_meta for param in offloaded.parameters())
    torch.testing.assert_close(offloaded(rows[-1]).logits.flatten(0, 1), target)


@pytest.mark.parametrize("kind", [tf.BertModel, tf.BertForSequenceClassification])
def test_padding_counts_for_nothing(kind):
    teacher = kind(tf.BertConfig(**SIZES, num_labels=1, initializer_range=0.2))
    plain = [tf.BatchEncoding({"input_ids": ids}) for ids in torch.randint(1, 32, (3, 4, 6))]
    padded = [functional.pad(batch["input_ids"], (0, 3)) for batch in plain]
    padded = [{"input_ids": ids, "attention_mask": ids != 0} for ids in [*padded, 0 * padded[0]]]
    results = [recover(pruned(teacher), teacher, batches, 4, progress=False) for batches in (plain, padded)]
    assert results[0] == pytest.approx(results[1], rel=1e-3)
    assert results[0].step > 0


def test_the_benchmark_runs(tmp_path, capsys):
    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(32)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny_gpt2().save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(map(str, torch.randint(32, (1600,)).tolist())))
    recovery.main([str(tmp_path / "text"), "--model", str(tmp_path), "--context", "16", "--steps", "2"])
    assert re.findall(r"\| (\w+) \| (\d+%)", capsys.readouterr().out) == [("prune", "70%"), ("recover", "70%")]
