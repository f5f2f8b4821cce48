"""The project as users get it: built, installed, and run away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("PYTHONPATH", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the sources as they are now, so that building leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("pure", "stateful", "tests", "property_tests"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-verify", "-m", "Sources"]):
        run("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(*PIP, "wheel", *OFFLINE, str(repository), cwd=folder)
    return next(folder.glob("regrow-*.whl"))


def test_the_wheel_holds_every_source_file_under_regrow_and_nothing_else(repository, wheel):
    sources = [path for name in ("pure", "stateful") for path in (repository / name).rglob("*.py")]
    expected = {f"regrow/{path.relative_to(repository).as_posix()}" for path in sources}
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert found == expected | {"regrow/pure/py.typed", "regrow/stateful/py.typed"}


def needed(name, extras):
    """The distributions that ``pip install name[extras]`` brings, of those that are installed here."""
    found, waiting = {}, [(name, extra) for extra in ("", *extras)]
    while waiting:
        name, extra = waiting.pop()
        if (name, extra) not in found:
            found[name, extra] = distribution(name)
            for required in map(Requirement, found[name, extra].requires or ()):
                if required.marker is None or required.marker.evaluate({"extra": extra}):
                    waiting += [(required.name, extra) for extra in ("", *required.extras)]
    return [each for (name, _), each in found.items() if name != "regrow"]


def install(requirement, extras, home):
    """Make an environment with regrow from ``requirement``. All else that it needs is linked in from this one."""
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    for each in needed("regrow", extras):
        for top in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(each.locate_file(top))
    run(*PIP, "install", *OFFLINE, "--ignore-installed", "--no-compile", "--prefix", home, requirement, cwd=home)
    return packages


THREE_PATHS = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL))
WITHOUT_EXTRAS = """
import contextlib, importlib.util, sys
import regrow.stateful.cli as cli
assert [name for name in ("numpy", "numba", "yaml", "tqdm") if importlib.util.find_spec(name)] == []
assert small[0].out_features == 128
open("text.txt", "w").write("Some words.")
torch.save(small.state_dict(), "small.pt")
for command in ("train", "compare a b", "export small.pt", "prune a b --text text.txt --sparsity 0.5"):
    with contextlib.redirect_stderr(sys.stdout):
        assert cli.main(command.split()) == 2
print(*sys.modules["regrow"].__path__)
"""


def test_from_a_wheel_with_torch_alone_the_three_paths_run_and_each_command_names_its_extra(wheel, tmp_path):
    packages = install(wheel, [], tmp_path / "environment")
    out = run(tmp_path / "environment" / "bin" / "python", "-c", THREE_PATHS + WITHOUT_EXTRAS, cwd=tmp_path)
    assert re.findall(r"its '(\w+)' extra", out) == ["train", "train", "train", "transformers"]
    assert out.splitlines()[-1] == str(packages / "regrow")


def test_from_a_git_url_with_its_extra_regrow_train_runs(repository, tmp_path):
    install(f"git+{repository.as_uri()}", ["train"], tmp_path / "environment")
    python, script = (tmp_path / "environment" / "bin" / name for name in ("python", "regrow"))
    assert "Test accuracy: 9" in run(python, script, "train", cwd=tmp_path)
    assert (tmp_path / "runs" / "1" / "model.pt").exists()
