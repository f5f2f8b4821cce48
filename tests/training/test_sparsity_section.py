"""Each algorithm's defaults in a config, and that a run gets as sparse as its config says."""

from pathlib import Path

import pytest
import torch

from regrow.pure.config.names import ALGORITHMS
from regrow.stateful.cli.config import for_new_run
from regrow.stateful.cli.config_keys import DEFAULTS

from .runs import GMP, assert_same_run, checkpoint, contents, metrics, write_config
from .test_overrides import flags, load

pytestmark = pytest.mark.usefixtures("no_picture")
RAMP = {"type": "polynomial", "init": 0, "final": 0.5, "stop": "75%"}


def section(text, *changes):
    return for_new_run(load(text, *changes))["sparsity"]


def sparsities(folder):
    return [row["sparsity"] for row in metrics(folder) if "sparsity" in row]


@pytest.mark.parametrize("name", ALGORITHMS)
def test_naming_an_algorithm_is_enough(regrow, project, name):
    expected = section(f"sparsity: {{algorithm: {name}, sparsity: 0.75}}")
    assert section(None, f"sparsity.algorithm={name}", "sparsity=0.75") == expected
    for other in ALGORITHMS:  # from the config that a run of it saved
        saved = f"sparsity: {section(None, f'sparsity.algorithm={other}')}"
        assert section(saved, "sparsity=0.75", f"sparsity.algorithm={name}") == expected
    regrow("train", write_config(project, sparsity={"algorithm": name}, epochs=1))
    logged = sparsities("runs/1")
    assert logged[0] == pytest.approx(0.9 if name in ("static", "set", "rigl") else 0, abs=0.01)
    assert logged[-1] == pytest.approx(0.9, abs=0.01)


def test_a_number_changes_only_the_number():
    assert section(None, "sparsity=0.5") == DEFAULTS["sparsity"] | {"sparsity": 0.5}
    assert section(f"sparsity: {GMP}", "sparsity=80%") == GMP | {"sparsity": RAMP | {"final": "80%"}}
    for several in ("[{sparsity: 0.1}]", "{sparsity: [0.1, 0.2]}", "{distribution: {'*': 0.1}}"):
        with pytest.raises(ValueError, match="changes one number"):
            section(f"sparsity: {several}", "sparsity=0.5")


def test_a_section_keeps_its_own_timing():
    for own in ({"algorithm": "set", "sparsity": 0.5, "update": {"freq": 7}}, {"algorithm": "gmp", "sparsity": RAMP}):
        assert section(f"sparsity: {own}") == own
    found = section("sparsity: [{type: gmp, distribution: {'fc*': 0.5}, update: {steps: [2, 9]}}]")
    assert found[0]["distribution"] == {"fc*": RAMP | {"stop": 9}}
    assert section("sparsity: {algorithm: set}", "sparsity.update.freq=5")["update"] == {"freq": 5, "stop": "75%"}
    assert section(None, "sparsity.update.freq=5", "sparsity.algorithm=movement")["update"]["freq"] == 5


@pytest.mark.parametrize(
    "sparsity",
    [
        {"algorithm": "gmp", "sparsity": RAMP | {"stop": 30}},
        {"algorithm": "gmp", "sparsity": RAMP | {"stop": 19}, "update": {"freq": 7}},
        {"algorithm": "gmp", "distribution": {"first.*": RAMP | {"stop": 30}}, "update": None},
        {"algorithm": "acdc", "sparsity": 0.5, "total_steps": 25},
    ],
)
def test_a_run_that_is_too_short_is_refused(regrow, project, sparsity):
    assert "too short for its sparsity" in regrow("train", write_config(project, sparsity=sparsity), status=2).err
    assert not Path("runs").exists()


def test_a_run_that_a_callback_stops_short_of_its_sparsity_fails(regrow, project):
    stopper = {"target": "user_code:Counter", "args": {"limit": 4}}
    done = regrow("train", write_config(project, sparsity=GMP, callbacks=[stopper]), status=1)
    assert "less sparse than the config says" in done.err and "model.pt" in contents("runs/1")


def test_a_run_saved_without_the_defaults_resumes_without_them(regrow, project, monkeypatch):
    def interrupt(self, trainer):
        if trainer.step == 5:
            raise KeyboardInterrupt

    config = write_config(project, sparsity={"algorithm": "gmp", "sparsity": 0.5}, epochs=2)
    with monkeypatch.context() as patch:  # as an earlier release
        patch.setattr("regrow.stateful.cli.train_command.for_new_run", lambda config: config)
        regrow("train", config, "--out", "unbroken")
        patch.setattr("regrow.stateful.training.LogSparsity.on_step_end", interrupt)
        for _ in range(2):
            regrow("train", config, status=130)
    with_rate = checkpoint("runs/1")["config"].replace("type: adamw", "type: adamw\n  lr: 0.01")
    torch.save(checkpoint("runs/1") | {"config": with_rate}, "runs/1/checkpoint.pt")
    Path("runs/1/config.yaml").write_text(with_rate)
    regrow("train", "--resume", "--out", "runs/1")
    regrow("train", config, *flags("workers=0"), "--resume")
    for folder in ("runs/1", "runs/2"):
        assert_same_run(folder, "unbroken")
