"""Data-parallel runs: gloo on the loopback address."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from regrow.stateful.cli import main
from tests.stacks.ranks import RanksFailed, on_ranks

from .runs import GMP, RIGL, assert_equal, assert_same_run, checkpoint, metrics, weights, write_config

pytestmark = pytest.mark.slow

SCRIPT = ["--no-python", str(Path(sys.executable).with_name("regrow"))]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *arguments, entry):
    launcher = [
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    command = [sys.executable, "-m", *launcher, *entry, "train", *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            out, err = child.communicate(timeout=300)
        finally:
            child.terminate()  # torchrun then ends its ranks
    return subprocess.CompletedProcess(command, child.returncode, out, err)


def _train(arguments, variables):
    os.environ.update(variables)
    return main(["train", *map(str, arguments)])


def forked_ranks(ranks, *arguments, **variables):
    """Each rank's exit status, with the variables that torchrun sets, but without its slow start."""
    return on_ranks(ranks, _train, arguments, {"MASTER_PORT": str(free_port()), **variables}, joined=False)


def test_two_ranks_match_one_process_with_one_bar_and_one_writer(regrow, project, no_picture):
    quiet = {"noisy": False}
    config = write_config(
        project, model={"target": "user_code:Net", "args": quiet}, data={"target": "user_code:blobs", "args": quiet}
    )
    regrow("train", config, "--out", "alone")
    done = torchrun(2, config, entry=SCRIPT)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Validation accuracy") == done.stderr.count(" 0/20 ") == 1
    assert "find_unused_parameters" not in done.stderr
    assert os.listdir("runs") == ["1"]
    assert_equal(*(checkpoint(folder)["optimizer"]["sparsity"]["masks"] for folder in ("runs/1", "alone")))
    torch.testing.assert_close(weights("runs/1"), weights("alone"))
    torch.testing.assert_close(metrics("runs/1"), metrics("alone"), rtol=1e-4, atol=1e-6)


# From three ranks up, the order of a sum changes its rounding.
@pytest.mark.parametrize(
    ("sparsity", "ranks", "strike"), [(RIGL, 3, "step:11:SIGKILL:1"), (GMP, 2, "write:3:SIGKILL:0")]
)
def test_when_a_rank_dies_the_run_resumes_bit_for_bit(project, sparsity, ranks, strike):
    config = write_config(project, sparsity=sparsity, model={"target": "user_code:Net", "args": {"width": 256}})
    assert forked_ranks(ranks, config, "--out", "unbroken") == [0] * ranks
    with pytest.raises(RanksFailed) as failure:
        forked_ranks(ranks, config, "--out", "broken", STRIKE=strike)
    assert failure.value.exit_codes[int(strike[-1])] == -signal.SIGKILL
    halfway = checkpoint("broken")
    assert (halfway["step"], len(halfway["ranks"])) == (8, ranks)
    assert not torch.equal(*(position["random"]["torch"] for position in halfway["ranks"][:2]))

    assert forked_ranks(ranks, "--out", "broken", "--resume") == [0] * ranks
    assert_same_run("broken", "unbroken")
    for name, mask in checkpoint("broken")["optimizer"]["sparsity"]["masks"].items():
        assert mask.sum() == mask.numel() / 2
        assert not weights("broken")[name][~mask].any()
        assert not torch.equal(mask, halfway["optimizer"]["sparsity"]["masks"][name])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names in /proc")
def test_no_thread_of_the_process_group_outlives_the_command(project):
    """One that does can abort a finished run as Python exits."""
    (project / "launch.py").write_text(
        "import pathlib, runpy\n"
        "try:\n"
        "    runpy.run_module('regrow.stateful.training', run_name='__main__')\n"
        "except SystemExit as end:\n"
        "    print('status', end.code, [path.read_text() for path in pathlib.Path('/proc/self/task').glob('*/comm')])\n"
    )
    done = torchrun(2, write_config(project, sparsity=RIGL), entry=[str(project / "launch.py")])
    assert done.stdout.count("status 0") == 2, done.stderr
    assert done.returncode == 0
    assert "gloo" not in done.stdout
