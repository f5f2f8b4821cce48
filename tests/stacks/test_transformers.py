"""The Transformers Trainer, with a tiny GPT-2."""

import subprocess
import sys

import pytest
import torch
from transformers import GPT2LMHeadModel, TrainingArguments

from regrow.stateful import AdamW, sparsify
from tests.helpers import assert_same
from tests.stacks.gpt2 import CONTEXT, MATRICES, tiny_gpt2
from tests.stacks.ranks import on_ranks, rank
from tests.stacks.recipes import recipe
from tests.stacks.runs import ALGORITHMS, FINAL_SPARSITY, assert_changed, assert_sparse, config_of, outcome

pytestmark = pytest.mark.usefixtures("fresh_accelerate")


def sequences(first, stop):
    tokens = torch.randint(first, stop, (40, CONTEXT), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def start(algorithm, folder, seed=0, **options):
    """The evaluation has only tokens that training never sees, so its loss rises."""
    settings = {"max_steps": 12, "save_steps": 4, "warmup_steps": 2, "per_device_train_batch_size": 2, **options}
    args = TrainingArguments(str(folder), use_cpu=True, report_to="none", disable_tqdm=True, **settings)
    data = {"train_set": sequences(0, 8), "eval_set": sequences(8, 32)}
    return recipe("Transformers", model=tiny_gpt2(seed), config=config_of(algorithm), args=args, **data)


def broken_and_unbroken(algorithm, folder, seed=0, **options):
    run = start(algorithm, folder / "unbroken", seed, **options)
    first = run.optimizer.masks()
    run.trainer.train()
    run.trainer.accelerator.wait_for_everyone()
    fresh = start(algorithm, folder / "resumed", seed + 7, **options)
    fresh.trainer.train(resume_from_checkpoint=str(folder / "unbroken" / "checkpoint-4"))
    return first, outcome(fresh.model, fresh.optimizer), outcome(run.model, run.optimizer)


def assert_resumes(results, algorithm):
    first, resumed, unbroken = results
    assert unbroken["step"] == 12
    assert_same(resumed, unbroken)
    assert_sparse(unbroken, FINAL_SPARSITY[algorithm])
    assert_changed(first, unbroken["masks"])


@pytest.mark.parametrize(
    "options",
    [{}, {"gradient_accumulation_steps": 2, "activation_checkpointing": True, "bf16": True}],
    ids=["plain", "accumulated, recomputed and mixed"],
)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_resumed_run_is_bit_identical(algorithm, options, tmp_path):
    assert_resumes(broken_and_unbroken(algorithm, tmp_path, **options), algorithm)


def on_two_ranks(algorithm, folder):
    return broken_and_unbroken(algorithm, folder, rank(), ddp_backend="gloo")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_two_ranks_agree_and_resume(algorithm, tmp_path):
    first, second = on_ranks(2, on_two_ranks, algorithm, tmp_path)
    assert_same(first, second)
    assert_resumes(first, algorithm)


def test_conv1d_weights_are_sparse_and_the_tied_embedding_is_not():
    model = tiny_gpt2()
    assert list(sparsify(model, AdamW(model.parameters()), 0.9).masks()) == MATRICES
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.weight.all()


def test_two_of_four_runs_along_the_inputs_of_conv1d():
    model = tiny_gpt2()
    for mask in sparsify(model, AdamW(model.parameters()), {"pattern": "2:4"}).masks().values():
        assert (mask.unflatten(0, (-1, 4)).sum(1) == 2).all()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_load_best_model_at_end_does_no_harm(algorithm, tmp_path):
    run = start(algorithm, tmp_path, load_best_model_at_end=True, eval_strategy="steps", eval_steps=4)
    run.trainer.train()
    folder = run.trainer.state.best_model_checkpoint
    assert folder.endswith("checkpoint-4")
    best = dict(GPT2LMHeadModel.from_pretrained(folder).state_dict())
    assert any(best[name][~mask].any() for name, mask in run.optimizer.masks().items())

    assert run.trainer.evaluate()["eval_loss"] == run.trainer.state.best_metric
    run.trainer.save_model(tmp_path / "final")
    assert_same(dict(GPT2LMHeadModel.from_pretrained(tmp_path / "final").state_dict()), best)

    run.optimizer.load_state_dict(run.optimizer.state_dict())
    with pytest.raises(RuntimeError, match="not zero where its mask prunes"):
        run.trainer.train()
    assert_same(dict(run.model.state_dict()), best)

    last = torch.load(tmp_path / "checkpoint-12" / "optimizer.pt", weights_only=True)["sparsity"]
    run.trainer.train(resume_from_checkpoint=folder)
    assert_same(run.optimizer.state_dict()["sparsity"], last)


def test_a_checkpoint_without_the_optimizer_is_refused(tmp_path):
    start("rigl", tmp_path, max_steps=4, save_only_model=True).trainer.train()
    with pytest.raises(RuntimeError, match="not zero where its mask prunes"):
        start("rigl", tmp_path, seed=7).trainer.train(resume_from_checkpoint=True)


WITHOUT_REGROW = """
import sys
sys.modules["regrow"] = None  # importing it is now an error
import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
torch.save(dict(model.state_dict()), sys.argv[2])
"""


@pytest.mark.slow
def test_save_pretrained_loads_without_regrow(tmp_path):
    run = start("gmp", tmp_path, save_strategy="no")
    run.trainer.train()
    run.model.save_pretrained(tmp_path / "model")
    subprocess.run([sys.executable, "-c", WITHOUT_REGROW, "model", "loaded.pt"], cwd=tmp_path, check=True, timeout=300)
    loaded = torch.load(tmp_path / "loaded.pt", weights_only=True)
    assert_same(loaded, dict(run.model.state_dict()))
    assert_sparse({"weights": loaded, "state": {}, "masks": run.optimizer.masks()}, 0.8)
