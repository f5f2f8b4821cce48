"""The project as users get it: built, installed, and run away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_regrow_train_runs_once_installed(source, repository, request, tmp_path):
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python = str(home / "bin" / "python")
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=tmp_path).strip())
    # A path in a .pth file lends torch and the rest, but not the editable install, whose own .pth is not run.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    requirement = str(request.getfixturevalue("wheel")) if source == "wheel" else f"git+{repository.as_uri()}"
    run(python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", requirement, cwd=tmp_path)

    find = "import regrow; print(*regrow.__path__)"
    assert run(python, "-c", find, cwd=tmp_path).strip() == str(packages / "regrow")
    assert "Test accuracy: 9" in run(str(home / "bin" / "regrow"), "train", cwd=tmp_path)
    assert (tmp_path / "runs" / "1" / "model.pt").exists()
