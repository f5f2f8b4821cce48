import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from regrow.stateful.cli import main


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Work in an empty folder on one thread, as child processes do too, and forget the user's modules afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(sys, "path", list(sys.path))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    sys.modules.pop("user_code", None)


@pytest.fixture
def regrow(capsys):
    """Run the command line in this process, and insist on its exit status."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert found == status, out + err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def no_picture(monkeypatch):
    """Drawing takes longer than a small run."""
    blank = SimpleNamespace(savefig=lambda file, format: None)
    monkeypatch.setattr("regrow.stateful.cli.train_command.draw_summary", lambda *arguments: blank)


@pytest.fixture
def project(tmp_path):
    """A folder with a user's own code in it."""
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "user_code.py").write_text(Path(__file__).with_name("user_code.py").read_text())
    return folder
