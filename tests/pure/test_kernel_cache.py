"""Whatever has happened to the compiler's cache or to the compiler, kernels give the right result."""

import ctypes
import errno
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from regrow.pure import SparsityWarning
from regrow.pure.kernels import choice
from regrow.stateful import SGD, SparseLinear
from regrow.stateful.inplace import tensors

numba = pytest.importorskip("numba")
from regrow.pure.kernels.compiled import cache, jit, threads  # noqa: E402


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def double(number):
    return number + number


def is_loaded(number=21, function=double):
    """Run the kernel as a new process would, and return whether it came from the cache."""
    kernel = jit.kernel(function)
    assert kernel(number) == 2 * number
    return bool(kernel.stats.cache_hits)


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-100],
    "zeroed in the middle": lambda data: data[:1000] + bytes(1000) + data[2000:],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_compiled_again_and_replaced(folder, damage):
    assert [is_loaded(), is_loaded()] == [False, True]
    (file,) = folder.rglob("*.nb?")
    file.write_bytes(damage(file.read_bytes()))
    assert [is_loaded(), is_loaded()] == [False, True]


def test_the_code_for_another_type_is_never_loaded(folder):
    assert [is_loaded(21), is_loaded(0.25)] == [False, False]
    first, second = folder.rglob("*.nb?")
    first.write_bytes(second.read_bytes())
    assert sorted([is_loaded(21), is_loaded(0.25)]) == [False, True]


def test_a_full_disk_only_leaves_the_kernel_uncached():
    with mock.patch.object(Path, "write_bytes", side_effect=OSError(errno.ENOSPC, "No space left")):
        assert [is_loaded(), is_loaded()] == [False, False]


def test_a_change_to_any_imported_source_compiles_again(folder, monkeypatch):
    (folder / "kernels").mkdir()
    source = folder / "kernels" / "loop.py"
    source.write_text("def double(number):\n    return number + number\ndef other():\n    from .. import helper")
    (folder / "helper.py").write_text("from .numbers import PRIME")
    monkeypatch.setattr(cache, "_build_key", cache._build_key.__wrapped__)
    module = {"__name__": __name__}
    exec(compile(source.read_text(), source, "exec"), module)
    loaded = []
    for prime in (3, 3, 5):
        (folder / "numbers.py").write_text(f"PRIME = {prime}")
        loaded.append(is_loaded(function=module["double"]))
    assert loaded == [False, True, False]


@pytest.fixture
def asked_anew(monkeypatch):
    monkeypatch.delenv("REGROW_KERNELS", raising=False)
    monkeypatch.setattr(choice, "_best_available", choice._best_available.__wrapped__)
    tensors._warn_once.cache_clear()


def test_without_the_jit_the_kernels_are_portable(asked_anew, monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert choice.choose_kernels() == (False, None)


def step():
    param = torch.nn.Parameter(torch.ones(2))
    param.grad = torch.ones(2)
    SGD([param], lr=0.5).step()
    assert param.tolist() == [0.5, 0.5]


def multiply():
    assert SparseLinear(torch.ones(3, 2))(torch.ones(2)).shape == (3,)


@pytest.mark.parametrize("work", [step, multiply])
def test_without_torchs_parallel_for_the_shell_warns_once_of_portable_kernels(asked_anew, monkeypatch, recwarn, work):
    monkeypatch.delitem(sys.modules, threads.__name__)
    monkeypatch.setattr(ctypes, "CDLL", lambda path: object())
    assert not choice.uses_compiled()
    assert len(recwarn) == 0
    with pytest.warns(SparsityWarning, match="portable kernels.*torch_parallel_for") as caught:
        work()
        work()
    assert len(caught) == 1
