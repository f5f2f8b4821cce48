"""LoRA that keeps zeros, with PEFT."""

import copy
import pickle

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from regrow import SparsityWarning, load_adapter, prune, sparsify, to_sparse_layers
from regrow.pure.masks.adapters import with_update
from regrow.stateful import AdamW, SparsityWrapperOptimizer, Static
from tests.benchmarks.memory import peak_bytes
from tests.helpers import assert_same
from tests.stacks.gpt2 import CONTEXT, MATRICES, tiny_gpt2

TOKENS = torch.randint(32, (8, CONTEXT), generator=torch.Generator().manual_seed(0))
X = torch.randn(6, 16, generator=torch.Generator().manual_seed(0))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16), nn.Tanh(), nn.Linear(16, 8))


def lora(targets=("0", "2"), **settings):
    return LoraConfig(**{"r": 4, "target_modules": list(targets), "init_lora_weights": False, **settings})


def gpt2_lora(**settings):
    return lora(["c_attn", "c_fc"], fan_in_fan_out=True, task_type="CAUSAL_LM", **settings)


def masked(model, config=0.5):
    return sparsify(model, torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], 0.01), config)


@torch.no_grad()
def outputs(model, x=X):
    result = model.eval()(x)
    return getattr(result, "logits", result)


def train(model, optimizer, x=X):
    for _ in range(2):
        result = model.train()(x)
        getattr(result, "logits", result).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def zeros(model):
    return {name: param == 0 for name, param in model.named_parameters() if param.dim() > 1}


def state(model):
    return copy.deepcopy(dict(model.state_dict()))


def assert_merges(model, x=X, **options):
    expected, before = outputs(model, x), zeros(copy.deepcopy(model).unload())
    merged = model.merge_and_unload(**options)
    torch.testing.assert_close(outputs(merged, x), expected, atol=2e-5, rtol=1e-4)
    assert any(flags.any() for flags in before.values())
    assert_same(zeros(merged), before)
    return merged


@pytest.mark.parametrize(("rs", "scaling"), [(False, 3), (True, 6)])
def test_a_layer_and_its_gradients_follow_the_formula(rs, scaling):
    model = get_peft_model(mlp(), lora(lora_alpha=12, use_rslora=rs, lora_bias=True))
    mask = masked(model).masks()["base_model.model.0.base_layer.weight"]
    layer = model.base_model.model[0]
    a, b, bias = layer.lora_A.default.weight, layer.lora_B.default.weight, layer.lora_B.default.bias
    x = X.clone().requires_grad_()
    expected, found = x @ (layer.weight + scaling * mask * (b @ a)).T + layer.bias + scaling * bias, layer(x)
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(y.sin().sum(), [x, a, b, bias]) for y in (found, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    assert a.all() and b.all() and mask.sum() == 256


def test_dropout_reaches_only_the_adapter():
    model = get_peft_model(mlp(), lora(lora_dropout=1.0))
    masked(model)
    with model.disable_adapter():
        expected = outputs(model)
    assert torch.equal(model.train()(X), expected) and not torch.equal(outputs(model), expected)


@pytest.mark.parametrize("config", ["pruned", {"init_method": "from_zeros"}, {"pattern": "2:4"}, 0.5], ids=str)
def test_gpt2_trains_and_merges_to_two_of_four(config):
    base = tiny_gpt2()
    returned = prune(base, {"pattern": "2:4"})
    model = get_peft_model(base, gpt2_lora(init_lora_weights=True))
    optimizer = masked(model, returned if config == "pruned" else config)
    before = outputs(model, TOKENS)
    train(model, optimizer, TOKENS)
    assert not torch.allclose(outputs(model, TOKENS), before, atol=1e-3)
    report = optimizer.report(TOKENS)
    assert (len(report.layers), report.selected.zeros) == (len(MATRICES), 0.5)
    merged = assert_merges(model, TOKENS, safe_merge=config == 0.5)
    for name in MATRICES:
        assert (merged.get_parameter(name).unflatten(0, (-1, 4)).count_nonzero(1) == 2).all()


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_convolutions(dims):
    torch.manual_seed(0)
    layer = getattr(nn, f"Conv{dims}d")(4, 6, 3, stride=2, padding=2, dilation=2, padding_mode="circular")
    model, x = get_peft_model(nn.Sequential(layer), lora(["0"], lora_bias=True)), torch.randn(2, 4, *[5] * dims)
    train(model, masked(model), x)
    assert_merges(model, x)


@pytest.mark.parametrize("name", ["0.weight", "base_model.model.0.base_layer.weight"])
def test_names_before_and_after_wrapping(name):
    def sparsities(**config):
        return [row.sparsity for row in masked(get_peft_model(mlp(), lora()), config).report().layers]

    assert sparsities(sparsity=0.5, param_filter=name) == [0.5]
    assert sparsities(sparsity=0.5, exclude=name) == [0.5, 0.5]
    assert sparsities(sparsity=0.5, distribution={name: 0.75}) == [0.75, 0.5, 0.5]
    assert sparsities(sparsity=0.5, param_filter="*.0.*.weight") == [0.5]


def test_a_frozen_head_stays_dense():
    sizes = LlamaConfig(vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    model = get_peft_model(LlamaForCausalLM(sizes), lora(["q_proj", "lm_head"]))
    assert len(masked(model).masks()) == 7 and model.lm_head.weight.all()


def test_a_backbone_whose_adapters_do_not_train_is_left_alone():
    model = nn.Sequential(get_peft_model(mlp(), lora()), nn.Linear(8, 8))
    assert list(sparsify(model, AdamW(model[1].parameters()), 0.5).masks()) == ["1.weight"]


def test_the_classes_mask_adapters_too():
    model = get_peft_model(mlp(), lora())
    factors = [param for param in model.parameters() if param.requires_grad]
    train(model, SparsityWrapperOptimizer(AdamW(factors), Static(model, 0.5)))
    assert_merges(model)


def test_an_entry_that_cancels_is_no_new_zero():
    weight, update = torch.tensor([1.0, 0.0]).bfloat16(), torch.tensor([-1.0, 0.0])
    merged = with_update(weight, update)
    assert 0 < merged[0] < 1e-30 and torch.equal(with_update(merged, -update), weight)


def test_merging_and_unmerging_several_adapters():
    model = get_peft_model(mlp(), lora())
    model.add_adapter("early", lora(["2"]))
    masked(model)
    model.add_adapter("late", lora(["0", "4"]))
    model.add_weighted_adapter(["default", "early", "late"], [1, 1, 1], "sum", "cat")
    model.set_adapter("sum")
    expected, before = outputs(model), state(model)
    mixed = model(X, adapter_names=["sum", "late", "__base__"] * 2)
    torch.testing.assert_close(mixed[::3], expected[::3])
    model.base_model.set_adapter(["default", "early", "late"])
    torch.testing.assert_close(outputs(model), expected)
    model.merge_adapter()
    torch.testing.assert_close(outputs(model), expected)
    model.unmerge_adapter()
    torch.testing.assert_close(state(model), before)
    with pytest.raises(ValueError, match="use_dora"):
        model.add_adapter("dora", lora(use_dora=True))
    assert_merges(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copies_train_and_save_alike(duplicate):
    model = get_peft_model(mlp(), lora())
    optimizer = masked(model)
    twin, its_optimizer = duplicate((model, optimizer))
    train(model, optimizer)
    train(twin, its_optimizer)
    twin.load_state_dict(state(twin))
    assert_same(state(twin), state(model))
    assert_merges(twin)


def test_the_backward_pass_keeps_no_dense_update():
    model = get_peft_model(nn.Sequential(*[nn.Linear(256, 256) for _ in range(16)]), lora(map(str, range(16))))
    masked(model)
    assert peak_bytes(lambda: model(torch.ones(256)).sum().backward()) < 4 * model.base_model.model[0].weight.nbytes


@pytest.mark.parametrize("merged", [False, True])
def test_a_saved_adapter_prunes_its_base_again(merged, tmp_path):
    settings = lora(["0"], modules_to_save=["4"])
    model = get_peft_model(mlp(), settings)
    optimizer = masked(model)
    train(model, optimizer)
    assert len(optimizer.masks()) == 3 and settings.init_lora_weights is False
    if merged:
        model.merge_adapter()
    model.save_pretrained(tmp_path)
    base = mlp()
    nn.init.normal_(base[4].weight)  # as a new classifier is drawn at each load
    loaded = load_adapter(base, tmp_path)
    torch.testing.assert_close(outputs(loaded), outputs(model))
    loaded.load_adapter(tmp_path, "second")
    loaded.set_adapter("second")
    torch.testing.assert_close(outputs(loaded), outputs(model))
    assert [int(flags.sum()) for flags in zeros(loaded.merge_and_unload()).values()] == [256, 256, 64]
    in_bfloat16 = load_adapter(mlp().bfloat16(), tmp_path)
    torch.testing.assert_close(outputs(in_bfloat16, X.bfloat16()).float(), outputs(model), atol=0.03, rtol=0)


def test_the_stored_form_of_the_masks():
    base = nn.Sequential(nn.Linear(5, 2, bias=False))
    weight = torch.tensor([[0.3, 0, -0.7, 0, 0], [0, 0, 0, 0.2, 0.9]])
    base[0].weight.data.copy_(weight)
    model = get_peft_model(base, lora(["0"]))
    masked(model, {"init_method": "from_zeros"})
    saved = peft.get_peft_model_state_dict(model)
    assert saved["base_model.regrow_masks.v1.0.weight.bits"].tolist() == [0b101, 0b11]
    assert torch.equal(saved["base_model.regrow_masks.v1.0.weight.sample"], weight.flatten())
    with pytest.raises(ValueError, match="upgrade regrow"):
        peft.set_peft_model_state_dict(model, {key.replace(".v1.", ".v2."): value for key, value in saved.items()})


def test_a_wrong_load_is_refused(tmp_path):
    base = mlp()
    config = prune(base, 0.5, torch.randn(64, 16), progress=False)
    model = get_peft_model(copy.deepcopy(base), lora())
    masked(model, config)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"regrow\.load_adapter"):
        PeftModel.from_pretrained(base, tmp_path)
    by_magnitude = mlp()
    prune(by_magnitude, 0.5)
    for other, cause in [(mlp(), "other values"), (by_magnitude, "zeros in other places"), (base[:3], "lacks")]:
        before = state(other)
        with pytest.raises(ValueError, match=cause):
            load_adapter(other, tmp_path)
        assert_same(state(other), before)
    assert torch.equal(outputs(load_adapter(base, tmp_path)), outputs(model))


def test_an_adapter_with_other_masks_or_none(tmp_path):
    plain, sparser, model = (get_peft_model(mlp(), lora()) for _ in range(3))
    masked(sparser, 0.75)
    masked(model, 0.5)
    plain.save_pretrained(tmp_path / "plain")
    sparser.save_pretrained(tmp_path / "sparser")
    assert torch.equal(outputs(load_adapter(mlp(), tmp_path / "plain")), outputs(plain))
    with pytest.raises(ValueError, match="another mask of '0.weight'"):
        model.load_adapter(tmp_path / "sparser", "default")
    with pytest.warns(SparsityWarning, match="saved without masks"):
        model.load_adapter(tmp_path / "plain", "default")


@pytest.mark.usefixtures("fresh_accelerate")
def test_the_trainer_resumes_in_bfloat16_with_gradient_checkpointing(tmp_path):
    def trained(seed, folder, checkpoint=None):
        model = get_peft_model(tiny_gpt2().bfloat16(), gpt2_lora(lora_dropout=0.1))
        torch.manual_seed(seed)
        settings = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "activation_checkpointing": True}
        args = TrainingArguments(str(folder), use_cpu=True, bf16=True, report_to="none", disable_tqdm=True, **settings)
        data = [{"input_ids": row, "labels": row} for row in TOKENS]
        Trainer(model, args, train_dataset=data, optimizers=(masked(model), None)).train(checkpoint)
        return model

    unbroken = trained(0, tmp_path)
    assert_same(state(trained(1, tmp_path / "resumed", str(tmp_path / "checkpoint-2"))), state(unbroken))
    early, last = (load_adapter(tiny_gpt2().bfloat16(), tmp_path / f"checkpoint-{step}") for step in (2, 4))
    assert_same(state(last), state(unbroken))
    assert not torch.equal(outputs(early, TOKENS), outputs(last, TOKENS))


@pytest.mark.parametrize(
    "settings",
    [
        peft.IA3Config(target_modules=["0", "2"], feedforward_modules=["2"]),
        peft.HiraConfig(r=2, target_modules=["0"]),
        peft.BeftConfig(target_modules=["0"]),
    ],
    ids=["IA3", "HiRA", "BEFT"],
)
def test_adapters_that_keep_zeros_by_themselves(settings):
    model = get_peft_model(mlp(), settings)
    config = prune(model, 0.5)
    assert len(config["init_method"]) == 3
    train(model, masked(model, config))
    assert_merges(model)


def test_prompts_train_and_pruning_their_base_warns():
    model = get_peft_model(tiny_gpt2(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.warns(SparsityWarning, match="does not save"):
        optimizer = masked(model, {"sparsity": 0.5, "param_filter": MATRICES})
    before = outputs(model, TOKENS[:, :8])
    train(model, optimizer, TOKENS[:, :8])
    assert not torch.equal(outputs(model, TOKENS[:, :8]), before) and optimizer.report().selected.zeros == 0.5


def after(change):
    model = get_peft_model(mlp(), lora())
    with torch.no_grad():
        change(model)
    return model


def quantize(model):
    model.base_model.model[0].base_layer.weight = nn.Parameter(torch.ones(32, 16, dtype=torch.int8), False)


@pytest.mark.parametrize(
    ("make", "config", "cause"),
    [
        (lambda: get_peft_model(mlp(), lora(use_dora=True)), 0.5, "use_dora"),
        (lambda: get_peft_model(mlp(), lora(init_lora_weights="pissa")), 0.5, "pissa"),
        (lambda: get_peft_model(mlp(), peft.LoHaConfig(target_modules=["0"])), 0.5, "loha"),
        (lambda: get_peft_model(mlp(), peft.AdaLoraConfig(target_modules=["0"], total_step=9)), 0.5, "adalora"),
        (lambda: get_peft_model(mlp(), lora([], target_parameters=["0.weight"])), 0.5, "ParamWrapper"),
        (lambda: get_peft_model(mlp(), lora(), mixed=True), 0.5, "MixedModel"),
        (lambda: get_peft_model(nn.Sequential(nn.Conv1d(8, 8, 3, groups=2)), lora(["0"])), 0.5, "grouped"),
        (lambda: get_peft_model(nn.Sequential(nn.MultiheadAttention(8, 2)), lora(["0"])), 0.5, "MultiheadAttention"),
        (lambda: peft.inject_adapter_in_model(lora(), mlp()), 0.5, "get_peft_model"),
        (lambda: after(lambda model: model.merge_adapter()), 0.5, "unmerge_adapter"),
        (lambda: after(lambda model: model.base_model.model[0].weight.zero_()), 0.5, "all zero"),
        (lambda: after(quantize), 0.5, "quantized"),
        (lambda: after(id), {"sparsity": 0.5, "algorithm": "set", "update": {"freq": 1}}, "algorithm is set"),
        (lambda: after(id), {"sparsity": 0.5, "rescale": True}, "rescale is set"),
        (lambda: after(id), {"sparsity": 0.5, "pattern": "units", "example": X}, "'units'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_keep_zeros_is_refused(make, config, cause):
    model = make()
    before = state(model)
    with pytest.raises(ValueError, match=cause):
        masked(model, config)
    assert_same(state(model), before)


@pytest.mark.parametrize("function", [prune, to_sparse_layers])
def test_lora_layers_are_not_pruned_or_converted(function):
    model = get_peft_model(mlp(), lora())
    before = state(model)
    with pytest.raises(ValueError, match="before get_peft_model"):
        function(model, 0.5)
    assert_same(state(model), before)
