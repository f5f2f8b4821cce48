"""The ``regrow`` command."""

import argparse
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ...pure import SparsityWarning
from ...pure.masks.budgets.shares import DISTRIBUTIONS
from ...pure.one_shot.solvers import CALIBRATED_DEFAULT, SOLVERS
from ..host.extras import require
from ..training import distributed
from . import file_commands, messages, prune_command, prune_options, speedup_command

_FILE_HELP = "a run's folder, a checkpoint, a saved state_dict, a safetensors file or a Transformers folder"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line. The status is 0, or 1 for a failed run, or 2 for bad input, or 130 after Ctrl-C."""
    args = _parser().parse_args(argv)
    try:
        with messages.one_line_warnings():
            _run(args)
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, ImportError, SparsityWarning) as error:  # a warning is raised under -W error
        messages.print_error(error)
        return 1 if isinstance(error, messages.RunFailed) else 2
    return 0


def _run(args: argparse.Namespace) -> None:
    if args.command == "inspect":
        file_commands.inspect(args.file)
    elif args.command == "export":
        file_commands.export(args.file, args.destination, overwrite=args.overwrite)
    elif args.command == "prune":
        with distributed.process_group():
            prune_options.check_options(args)
            if args.speedup is None:
                prune_command.prune_language_model(args)
            else:
                speedup_command.speed_up_model(args)
    elif args.command == "compare":
        require("regrow compare", "filelock", "matplotlib", "numpy", "yaml")
        from .compare_command import compare

        compare(args.runs, args.out, overwrite=args.overwrite)
    else:
        require("regrow train", "filelock", "matplotlib", "numpy", "tqdm", "yaml")
        from .train_command import train

        with distributed.process_group():
            train(args.config, args.set, args.out, resume=args.resume, overwrite=args.overwrite)


def _parser() -> argparse.ArgumentParser:
    description = "Train sparse networks, compare the runs, prune text models, and look into weight files."
    parser = argparse.ArgumentParser(prog="regrow", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"regrow {version('regrow')}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, details: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}. {details}"
        return commands.add_parser(name, help=summary, description=description, allow_abbrev=False)

    details = "The weights, a checkpoint, the metrics and a picture go into one folder. Needs the 'train' extra."
    train = command("train", "train a sparse network, as a YAML config describes it", details)
    _add(train, "config", "a YAML file (default: RigL at 90%% sparsity on scikit-learn's digits)", nargs="?", type=Path)
    text = "change one value of the config, such as seed=1 or sparsity=0.95; may be repeated"
    train.add_argument("--set", help=text, action="append", default=[], metavar="KEY=VALUE")
    _add(train, "--out", "the run's folder (default: the next of runs/1, runs/2, ...)", type=Path, metavar="FOLDER")
    mode = train.add_mutually_exclusive_group()
    text = "continue from the last checkpoint in --out, or else of the latest run with this config"
    _add(mode, "--resume", text, action="store_true")
    _add(mode, "--overwrite", "delete the results in --out, and start again", action="store_true")

    details = (
        "Runs that differ only in their seed form one row, with the mean and the standard deviation. Runs that cannot "
        "be compared are named and left out. Needs the 'train' extra."
    )
    add = partial(_add, command("compare", "compare finished runs in one table and one picture", details))
    add("runs", "a folder that regrow train wrote, or a folder of such runs", nargs="+", type=Path, metavar="RUN")
    add("--out", "the PNG to write", type=Path, default="comparison.png", metavar="FILE")
    add("--overwrite", "replace --out even if it is not an earlier comparison", action="store_true")

    details = (
        "Calibrates on a text file, and writes a folder that from_pretrained loads. --speedup removes whole units from "
        "a causal language model, a text classifier or an encoder, until it is measured to be that much faster. "
        "--sparsity sets weights of a causal language model to zero; that model need not fit in memory, and after an "
        "interrupt the same command goes on from the last finished layer. Needs the 'transformers' extra."
    )
    add = partial(_add, command("prune", "make a pretrained text model faster or sparse, without labels", details))
    add("model", "a model of Transformers: its name on the hub, or its folder", metavar="MODEL")
    add("out", "the folder to write, which must be new or empty", type=Path, metavar="OUT")
    text = "UTF-8 text or JSON Lines; for a classifier or an encoder, each line is one text"
    add("--text", text, type=Path, required=True, metavar="FILE")
    add("--speedup", "how many times faster the model must run on --device, such as 2", type=float, metavar="FACTOR")
    text = "with --speedup, allow sizes that the model's config cannot describe; loading the result then needs regrow"
    add("--no-portable", text, action="store_true")
    add("--sparsity", "the share of weights to set to zero, such as 0.5; a pattern like 2:4 needs none", type=float)
    add("--pattern", "2:4 keeps 2 of every 4 weights, and 4x4 prunes whole blocks (default: single weights)")
    text = "how the weights are chosen; guided is the most accurate, and magnitude does not calibrate"
    add("--method", f"{text} (default: {CALIBRATED_DEFAULT})", choices=SOLVERS)
    add("--distribution", "how the layers share the sparsity (default: uniform)", choices=DISTRIBUTIONS)
    add("--max-sparsity", "no layer gets sparser than this", type=float, metavar="SPARSITY")
    text = "weights to leave whole, by name, such as '*.mlp.*'; may be repeated"
    add("--exclude", text, action="append", metavar="GLOB")
    text = "the most tokens in a row (default: 256, or the model's limit if lower)"
    add("--context", text, type=int, metavar="N")
    text = "the most rows or texts to calibrate on (default: 64, or with --speedup as many as fill 32 batches)"
    add("--rows", text, type=int, metavar="N")
    text = "the most held-out rows to measure a causal model's perplexity on (default: 32)"
    add("--test-rows", text, type=int, metavar="N")
    text = "then train this many steps to give the dense model's outputs; this needs both models whole in memory"
    add("--recover", text, type=int, metavar="STEPS")
    add("--device", "where to compute: cpu, an accelerator such as cuda:1, or auto", default="cpu")
    dtypes = ["auto", "float32", "bfloat16", "float16"]
    add("--dtype", "the dtype to compute and save in; auto is the stored one", choices=dtypes, default="auto")

    details = "No code from the file is run. Safetensors files need the 'train' extra."
    inspect = command("inspect", "print the sparsity of each layer in a weight file", details)
    _add(inspect, "file", _FILE_HELP, type=Path)

    details = "Each zero takes one bit, and regrow.stateful.load_compact reads the file. Needs the 'train' extra."
    add = partial(_add, command("export", "write sparse weights as a compact safetensors file", details))
    add("file", _FILE_HELP, type=Path)
    add("destination", "the file to write (default: beside the source)", nargs="?", type=Path)
    add("--overwrite", "replace the destination if it exists", action="store_true")
    return parser


def _add(parser: Any, name: str, text: str, **options: Any) -> None:
    parser.add_argument(name, help=text + (" (default: %(default)s)" if "default" in options else ""), **options)
