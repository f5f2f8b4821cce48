import json
import os
from pathlib import Path

import pytest
import yaml

from regrow.stateful.cli.config import load_config
from regrow.stateful.cli.config_values import resolve_shares
from regrow.stateful.cli.yaml_file import format_yaml

CLEAN = """\
model: {type: mlp, hidden: [32]}
optimizer:
  type: adamw
  lr: 0.001
sparsity:
  algorithm: gmp
  pattern: "2:4"
  exclude: ["Head.*"]
steps: 1000
seed: 10
tensorboard: false
"""


def load(data):
    Path("run.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return load_config(Path("run.yaml"))


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", " \t\n"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", "'1E-3'"),
        CLEAN.replace("1000", "1e3"),
        CLEAN.replace("1000", "1_000"),
        CLEAN.replace("seed: 10", "seed: 010"),
        CLEAN.replace('"2:4"', "2:4"),
        CLEAN.replace("false", '"False"'),
        CLEAN.replace("false", "no"),
        CLEAN.replace("adamw", "AdamW").replace("gmp", "GMP").replace("mlp", "MLP"),
        CLEAN.replace("lr", "LR").replace("model", "Model"),
        CLEAN.replace("  type: adamw", "  <<: {type: adamw, lr: 5}"),
        CLEAN.replace("  type: adamw", "  <<: [&a {<<: {type: sgd}, type: adamw}, *a]"),
        CLEAN.replace(": ", ":\t"),
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        json.dumps(yaml.safe_load(CLEAN), indent="\t", separators=(",", ":\t")).replace("\n", "\r\n").encode("utf-16"),
    ],
)
def test_a_config_as_people_save_it_means_the_same(saved):
    config = load(saved)
    assert config == load(CLEAN)
    assert config["optimizer"] == {"type": "adamw", "lr": 0.001}
    assert config["sparsity"] == {"algorithm": "gmp", "pattern": "2:4", "exclude": ["Head.*"]}


def test_a_users_arguments_stay_as_written_through_saving():
    config = load("model: {target: 'My:Net', args: {Rate: 1e-3, tag: '1e-3', share: 5%, Mode: None, day: 2024-01-01}}")
    expected = {"Rate": 0.001, "tag": "1e-3", "share": "5%", "Mode": "None", "day": "2024-01-01"}
    assert resolve_shares(config, 100)["model"] == {"target": "My:Net", "args": expected}
    assert load(format_yaml(config)) == config


def test_a_merged_mapping_may_itself_merge():
    config = load("schedules:\n  lr: &a {<<: {type: linear, slope: 1}, slope: 2}\noptimizer: {<<: *a}")
    assert config["optimizer"] == config["schedules"]["lr"] == {"type": "linear", "slope": 2}


def nested_aliases(form):
    lines = [f"k{i}: &k{i} " + form.format(", ".join([f"*k{i - 1}"] * 10)) for i in range(1, 11)]
    return "\n".join(["k0: &k0 {a: 1}", *lines])


TOO_MUCH = {
    "6 MB": ("seed: [" + "1, " * 2_000_000 + "]", "at most 1,000,000 bytes"),
    "aliases": (nested_aliases("[{}]"), "a config has at most 50,000 keys and values"),
    "merge keys": (nested_aliases("{{<<: [{}]}}"), "at most 50,000 keys and values"),
    "a long alias": (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 60}]", "1,000,000 characters"),
    "nesting": ("seed: " + "[" * 5000, "50 levels"),
    "nesting by aliases": ("- &k0 1\n" + "".join(f"- &k{i + 1} [*k{i}]\n" for i in range(60)), "50 levels"),
    "Latin-1": ("# Größe".encode("latin-1"), "not UTF-8 text, at position 4"),
}


@pytest.mark.parametrize(("text", "message"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_a_config_past_a_limit_is_refused(text, message):
    with pytest.raises(ValueError, match=f"run.yaml.*{message}"):
        load(text)


def test_shares_are_steps_where_steps_are_due_and_fractions_elsewhere():
    given = {"stop": "75%", "freq": "0.01%", "steps": ["0%", "14.5 %", 7], "half_period": "200%", "sparsity": "90%"}
    assert resolve_shares(given, 100) == {
        "stop": 75,
        "freq": 1,
        "steps": [0, 15, 7],
        "half_period": 200,
        "sparsity": 0.9,
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", ["run.yaml is empty"]),
        ("- epochs", ["must hold keys and values"]),
        ("```yaml\nepochs: 1\n```", ["line 1", "'`'"]),
        ('// mine\n{\n"epochs": 1}', ["line 3", "not //"]),
        ("epochs: [1", ["run.yaml, line 1"]),
        ("model:\n\ttype: mlp", ["line 2", "spaces, not tabs"]),
        ("sparsity:\n  exclude: *.bias", ["line 2", "in quotes"]),
        ("seed: 1\nseed: 2", ["line 2", "'seed' is repeated"]),
        ("seed: 1\nSeed: 2", ["'seed' is given twice"]),
        ("seed: 1\n---\nseed: 2", ["2 documents"]),
        ("seed: !!python/name:os.system", ["line 1"]),
        ("model: &a [*a]", ["50 levels of nesting, with all aliases"]),
        ("epoch: 3", ["'epoch'", "3", "Did you mean 'epochs'?"]),
        ("epochs: 2.5", ["epochs is 2.5", "whole number of at least 1"]),
        ("epochs: 1\nsteps: 5", ["exactly one"]),
        ("batch_size: many", ["batch_size is 'many'"]),
        ("batch_size: 5000", ["batch_size is 5000", "1437"]),
        ("tensorboard: 2", ["tensorboard is 2", "true or false"]),
        ("checkpoint_every: 0", ["checkpoint_every is 0"]),
        ("clip_grad_norm: 0", ["clip_grad_norm is 0", "above 0"]),
        ("precision: bf16", ["precision is 'bf16'", "float32, bfloat16, float16"]),
        ("precision: float16\noptimizer: lbfgs", ["does not work with LBFGS"]),
        ("accumulate: 0", ["accumulate is 0"]),
        ("callbacks: 3", ["callbacks is 3", "must be a list"]),
        ("callbacks: [{args: {}}]", ["callbacks.0 needs the key 'target'"]),
        ("callbacks: [{target: 'a:b', arg: {}}]", ["callbacks.0", "Did you mean 'args'?"]),
        ("callbacks: ['torch.nn:ReLU']", ["callbacks.0.target is ReLU()", "Callback"]),
        ("callbacks: regrow.stateful.training:OptimizerCallback", ["the key 'optimizer' sets"]),
        ("loss: null", ["needs a loss function"]),
        ("device: gpu0", ["device is 'gpu0'", "cpu, auto"]),
        ("weights: absent.pt", ["absent.pt: No such file"]),
        ("model: mpl", ["model.type is 'mpl'", "mlp, cnn"]),
        ("model: {hiden: [3]}", ["'hiden'", "Did you mean 'hidden'?"]),
        ("model: {hidden: [0]}", ["model.hidden is 0"]),
        ("model: {dropout: 1}", ["model.dropout is 1", "[0, 1)"]),
        ("model: {target: net.Net}", ["model.target is 'net.Net'", "module:callable"]),
        ("model: {target: 'absent_code:Net'}", ["model.target", "No module named 'absent_code'"]),
        ("model: {target: 'torch.nn:Linaer'}", ["Did you mean 'Linear'?"]),
        ("model: {target: 'torch.nn:Linear', args: {in_feature: 1}}", ["model.target", "argument 'in_feature'"]),
        ("model: {target: 'torch.nn:Linear', args: {in_features: 3, out_features: 3}}", ["model fails on a batch"]),
        ("model: {target: 'collections:OrderedDict'}", ["must return a torch.nn.Module"]),
        ("data: idx", ["needs the key 'path'"]),
        ("data: {type: idx, path: absent}", ["data.path is", "absent"]),
        ("loss: {target: 'torch.nn:CrossEntropyLoss', args: {reduction: none}}", ["tensor of one number"]),
        ("optimizer: adm", ["'adm'", "Did you mean"]),
        ("optimizer: {lr: -1}", ["lr is -1"]),
        ("optimizer: {learning_rate: 1}", ["'learning_rate'"]),
        ("schedules: {lr: {type: cosin}}", ["schedules.lr", "'cosin'", "Did you mean"]),
        ("schedules: {lr: {type: linear, init: 0.1, slope: -1}}", ["schedules.lr", "at step 879"]),
        ("schedules: {weight_decy: 0.1}", ["schedules.weight_decy", "Did you mean 'weight_decay'?"]),
        ("schedules: {betas.0: 1.5}", ["schedules.betas.0 at step 0", "1.5"]),
        ("optimizer: SparseAdam", ["cannot step", "dense gradients"]),
        ("optimizer: {type: lbfgs, line_search_fn: armijo}", ["'armijo'", "strong_wolfe"]),
        ("model: {hidden: [1e17]}", ["model is", "cannot be built"]),
        ("lr: 0.1", ["unknown key 'lr'", "Did you mean 'optimizer.lr'?"]),
        ("packed: true", ["Did you mean 'sparsity.packed'?"]),
        ("callbacks: cb.Stop", ["'cb.Stop'"]),
        ("sparsity: {sparsity: 0.9, exclude: head}", ["Did you mean 'head.*'?"]),
        ("sparsity: 90", ["sparsity", "90"]),
        ("sparsity: {algorithm: rigel, sparsity: 0.9}", ["'rigel'", "Did you mean"]),
        ("sparsity: {sparsity: 0.9, distrbution: erk}", ["'distrbution'", "Did you mean 'distribution'?"]),
        ("sparsity: {algorithm: set, sparsity: 0.9, update: {stop: 750%}}", ["stop is '750%'", "0% to 100%"]),
        ("sparsity: {sparsity: 0.9, param_filter: 'conv*'}", ["fc1.weight"]),
        ("sparsity: null\nsparse_layers: true", ["sparse_layers is true"]),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_run(regrow, text, words):
    Path("run.yaml").write_text(text)
    done = regrow("train", "run.yaml", status=2)
    assert done.err.startswith("regrow: error: ") and done.err.count("\n") == 1
    assert [word for word in words if word not in done.err] == [], done.err
    assert os.listdir() == ["run.yaml"]


def test_a_schedules_timescale_may_be_a_share_of_the_run():
    schedules = {"lr": {"type": "inversesqrt", "timescale": "10%"}, "eps": {"timescale": "200%"}}
    assert [one["timescale"] for one in resolve_shares(schedules, 400).values()] == [40, 800]


def test_a_budgets_globs_keep_their_case_and_the_length_of_the_run_may_be_a_share():
    config = load('sparsity: {Algorithm: acdc, total_steps: 100%, distribution: {"Head.*": 50%, "*": "0.9"}}')
    expected = {"algorithm": "acdc", "total_steps": 400, "distribution": {"Head.*": 0.5, "*": 0.9}}
    assert resolve_shares(config["sparsity"], 400) == expected
