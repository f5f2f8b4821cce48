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

import regrow

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
NOT_INHERITED = ("PYTHONPATH", "MYPYPATH", "GIT_")


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if not key.startswith(NOT_INHERITED)}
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
    """Built from a source distribution, as a release is."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, cwd=repository)
    return next(folder.glob("regrow-*.whl"))


def test_the_wheel_holds_every_source_file_under_regrow_and_nothing_else(repository, wheel):
    sources = [path for name in ("pure", "stateful") for path in (repository / name).rglob("*.py")]
    expected = {f"regrow/{path.relative_to(repository).as_posix()}" for path in sources}
    expected = {name.replace("stateful/top_level/", "") for name in expected}
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert found == expected | {"regrow/py.typed"}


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


def install(requirement, extras, home, *options):
    """Make an environment with regrow from ``requirement``. All else that it needs is linked in from this one."""
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": home}))
    for each in needed("regrow", extras):
        for top in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(each.locate_file(top))
    options = [*OFFLINE, "--ignore-installed", "--no-compile", "--prefix", home, *options]
    run(*PIP, "install", *options, requirement, cwd=home)
    return packages


NAMES_AND_VERSION = """
import importlib.metadata, regrow
assert regrow.stateful.sparsify is regrow.sparsify and regrow.pure.SparsityWarning is regrow.SparsityWarning
print(regrow.__version__, importlib.metadata.version("regrow"), *[getattr(regrow, n).__name__ for n in regrow.__all__])
"""
# Without torch's types, which take mypy a minute.
MYPY_SETTINGS = """
[mypy]
no_implicit_reexport = True
[mypy-torch.*,numpy.*]
follow_imports = skip
follow_imports_for_stubs = True
"""


@pytest.fixture(scope="module")
def mypy_folder(tmp_path_factory):
    """Shared by all installs, so that mypy's cache is."""
    folder = tmp_path_factory.mktemp("mypy")
    (folder / "mypy.ini").write_text(MYPY_SETTINGS)
    return folder


def assert_has_types(python, folder):
    """mypy knows each name's signature and the version's type, and refuses a misspelled name."""
    functions = [*regrow.__all__, "pure.adam_update", "stateful.make_optimizer"]
    lines = ["import regrow", "regrow.sparsfy  # type: ignore[attr-defined]", "reveal_type(regrow.__version__)"]
    lines += [f"reveal_type(regrow.{name})" for name in functions]
    (folder / "program.py").write_text("\n".join(lines))
    options = ["--python-executable", python, "--warn-unused-ignores"]
    out = run(sys.executable, "-m", "mypy", *options, "program.py", cwd=folder)
    assert re.findall(r'Revealed type is "(?:builtins\.|Overload\()?(\w+)', out) == ["str"] + ["def"] * len(functions)


def assert_has_names_version_and_types(home, mypy_folder):
    python = home / "bin" / "python"
    out = run(python, "-c", NAMES_AND_VERSION, cwd=home)
    assert out.split() == [regrow.__version__, regrow.__version__, *regrow.__all__]
    assert_has_types(python, mypy_folder)


THREE_PATHS = """
import regrow, torch
model, x = torch.nn.Sequential(torch.nn.Linear(8, 256), torch.nn.ReLU(), torch.nn.Linear(256, 4)), torch.randn(512, 8)
small, _ = regrow.compress(model, x.split(128), multiply_adds=0.5)
optimizer = regrow.sparsify(model, torch.optim.AdamW(model.parameters()), regrow.prune(model, 0.5, [x]))
model(x).square().mean().backward()
optimizer.step()
"""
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


def test_from_a_wheel_with_torch_alone_three_paths_run_and_each_command_names_its_extra(wheel, mypy_folder, tmp_path):
    packages = install(wheel, [], tmp_path / "environment")
    out = run(tmp_path / "environment" / "bin" / "python", "-c", THREE_PATHS + WITHOUT_EXTRAS, cwd=tmp_path)
    assert re.findall(r"its '(\w+)' extra", out) == ["train", "train", "train", "transformers"]
    assert out.splitlines()[-1] == str(packages / "regrow")
    assert_has_names_version_and_types(tmp_path / "environment", mypy_folder)


def test_from_a_git_url_with_its_extra_regrow_train_runs(repository, mypy_folder, tmp_path):
    install(f"git+{repository.as_uri()}", ["train"], tmp_path / "environment")
    python, script = (tmp_path / "environment" / "bin" / name for name in ("python", "regrow"))
    assert "Test accuracy: 9" in run(python, script, "train", cwd=tmp_path)
    assert (tmp_path / "runs" / "1" / "model.pt").exists()
    assert_has_names_version_and_types(tmp_path / "environment", mypy_folder)


def test_an_editable_install_has_types_and_sees_a_package_that_is_added_later(repository, mypy_folder, tmp_path):
    checkout, home = tmp_path / "checkout", tmp_path / "environment"
    run("git", "clone", repository, checkout, cwd=tmp_path)
    install(checkout, [], home, "--editable")
    assert run("git", "status", "--porcelain", cwd=checkout) == ""
    assert_has_names_version_and_types(home, mypy_folder)

    (checkout / "pure" / "added").mkdir()
    (checkout / "pure" / "added" / "__init__.py").write_text("ANSWER = 42")
    program = "from regrow.pure.added import ANSWER\nprint(ANSWER)"
    assert run(home / "bin" / "python", "-c", program, cwd=tmp_path) == "42\n"
    options = ["--python-executable", home / "bin" / "python"]
    assert "Success" in run(sys.executable, "-m", "mypy", *options, "-c", program, cwd=mypy_folder)
