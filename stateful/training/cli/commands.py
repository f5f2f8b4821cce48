"""The ``regrow`` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from ....pure import SparsityWarning
from ...extras import require
from .. import distributed
from . import file_commands, messages

_FILE_HELP = "weights: a run's folder, a checkpoint, a state_dict, a safetensors file, a Transformers folder, ..."


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. The status is 0, or 2 for bad input, or 130 after Ctrl-C."""
    arguments = _parser().parse_args(argv)
    try:
        with messages.one_line_warnings():
            _run(arguments)
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, ImportError, SparsityWarning) as error:  # a warning is raised under -W error
        print(messages.error_line(error), file=sys.stderr)
        return 2
    return 0


def _run(arguments: argparse.Namespace) -> None:
    if arguments.command == "inspect":
        file_commands.inspect(arguments.file)
    elif arguments.command == "export":
        file_commands.export(arguments.file, arguments.destination, overwrite=arguments.overwrite)
    else:
        require("regrow train", "matplotlib", "numpy", "tqdm", "yaml")
        from .train_command import train

        with distributed.process_group():
            train(arguments.config, arguments.out, resume=arguments.resume, overwrite=arguments.overwrite)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="regrow", description="Sparse training for PyTorch.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"regrow {version('regrow')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.", allow_abbrev=False)

    train = add("train", "train a sparse network")
    train.add_argument("config", nargs="?", type=Path, help="a YAML file (default: RigL at 90%% on bundled digits)")
    train.add_argument("--out", type=Path, metavar="FOLDER", help="the run's folder (default: runs/1, runs/2, ...)")
    mode = train.add_mutually_exclusive_group()
    mode.add_argument(
        "--resume", action="store_true", help="go on from the last checkpoint of --out, or of the config's latest run"
    )
    mode.add_argument("--overwrite", action="store_true", help="replace the results in --out")

    add("inspect", "print the sparsity of each layer").add_argument("file", type=Path, help=_FILE_HELP)

    export = add("export", "write the weights as a compact safetensors file")
    export.add_argument("file", type=Path, help=_FILE_HELP)
    export.add_argument("destination", nargs="?", type=Path, help="the file to write (default: beside the source)")
    export.add_argument("--overwrite", action="store_true", help="replace the destination if it exists")
    return parser
