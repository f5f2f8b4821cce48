"""``${NAME}`` in a config, and secrets."""

from pathlib import Path

import pytest

from regrow.stateful.cli.config import for_new_run
from regrow.stateful.cli.environment import expanded
from regrow.stateful.cli.finished_runs import settings_of

from .runs import contents, write_config
from .test_overrides import load


def test_a_variable_reaches_the_users_code_and_nothing_else(regrow, project, monkeypatch, no_picture):
    data = {"target": "user_code:private_blobs", "args": {"token": "${KEY}"}}
    config = write_config(project, data=data, code_folder="${CODE}", epochs=1)
    monkeypatch.setenv("CODE", str(project))
    monkeypatch.delenv("KEY", raising=False)
    assert "data.args.token reads the environment variable KEY" in regrow("train", config, status=2).err
    monkeypatch.setenv("KEY", "open-barley")
    assert "${KEY} is wrong" in regrow("train", config, status=2).err
    monkeypatch.setenv("KEY", "open-sesame")
    regrow("train", config)
    regrow("train", "--resume")
    assert not any(b"open-sesame" in data for data in contents("runs/1").values())
    assert "${CODE}" in Path("runs/1/config.yaml").read_text()


@pytest.mark.parametrize(
    "args", ["token: hush", "HF_Token: hush", "db: {password: hush}", "apiKey: hush", "urls: ['ftp://me:hush@host']"]
)
def test_a_literal_secret_is_refused_and_never_printed(args):
    config = load(f"callbacks: [{{target: 'a:b', args: {{{args}}}}}]")
    with pytest.raises(ValueError, match="callbacks.0.args.* holds a secret") as error:
        for_new_run(config)
    assert "hush" not in f"{error.value} {settings_of(config)}"


def test_what_only_looks_like_a_secret_or_a_variable_is_kept():
    config = for_new_run(load("model: {target: 'a:b', args: {pad_token: '<pad>', token: true, text: '$${A} $B'}}"))
    assert expanded(config)["model"]["args"] == {"pad_token": "<pad>", "token": True, "text": "${A} $B"}


@pytest.mark.parametrize(
    ("text", "message"), [("seed: ${SEED}", "only args and paths"), ("model: {args: {a: ${A}}}", "in quotes")]
)
def test_a_variable_that_cannot_be_read_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        load(text)
