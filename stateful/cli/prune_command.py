"""``regrow prune``: prune a pretrained language model in one shot, and write it as an ordinary Transformers folder."""

import argparse
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor, nn

from ...pure.config import SparsityConfig
from ...pure.masks.selection.kernel import count_true
from ...pure.one_shot.solvers import CALIBRATED_DEFAULT
from ..host.extras import require
from ..host.replicas import CheckedReplicas, Replicas
from ..model.transformers.language_models import batches_of, perplexity
from ..pruning.one_shot import Pruning
from ..pruning.recovery import recover
from ..pruning.weight_store import WeightStore
from ..training.distributed import choose_device, on_first_rank, rank, world_size
from . import output_folder
from .heap import free_large_tensors_at_once
from .memory import check_room_to_recover
from .messages import counted
from .saved_work import SavedWork, remove_saved_work
from .text_file import read_passages
from .text_rows import Rows, choose_rows

_SETTINGS = ("sparsity", "pattern", "method", "distribution", "max_sparsity", "exclude")


def prune_language_model(arguments: argparse.Namespace) -> None:
    """Run ``regrow prune``. All input is checked before the long work, the cheapest checks first."""
    free_large_tensors_at_once()
    arguments.method = arguments.method or CALIBRATED_DEFAULT
    given = {key: getattr(arguments, key) for key in _SETTINGS}
    config = SparsityConfig(**{key: value for key, value in given.items() if value is not None})
    device = choose_device(arguments.device)
    passages = read_passages(arguments.text)
    on_first_rank(partial(output_folder.check_can_write, arguments.out))
    earlier_partials = on_first_rank(partial(output_folder.partial_folders, arguments.out))
    require("regrow prune", "transformers", "accelerate", "tqdm", extra="transformers")
    from ..model.transformers import pretrained

    ranks = CheckedReplicas()
    with pretrained.quiet(), output_folder.scratch_folder(arguments.out) as scratch:
        with ranks.failing_together():
            text_config = pretrained.load_text_config(arguments.model)
            tokenizer = pretrained.load_tokenizer(arguments.model)
            rows = choose_rows(arguments, passages, tokenizer, text_config)
            _check_enough_rows(arguments, rows)
            extra_files = pretrained.extra_files(arguments.model)
            model, teacher = pretrained.load_model(arguments.model, arguments.dtype, offload_folder=scratch), None
            if arguments.recover is not None:
                check_room_to_recover(model, device)
                model, teacher = (pretrained.load_model(arguments.model, arguments.dtype).to(device) for _ in range(2))
            saved = _saved_work(arguments, config, device, rows.calibration, pretrained.model_files(arguments.model))
            with output_folder.temporary_files_in(scratch), _naming_saved_work(saved):
                _prune(arguments, model, config, device, rows, ranks, saved)
        if teacher is not None:
            _recover(model, teacher, rows, arguments.recover)
        if rank() > 0:
            return
        output_folder.remove_leftovers(earlier_partials)
        with output_folder.new_folder(arguments.out) as folder:
            pretrained.save_folder(model, tokenizer, extra_files, folder)
    remove_saved_work(arguments.out)
    print(f"Wrote {arguments.out}.")


def _prune(
    arguments: argparse.Namespace,
    model: nn.Module,
    config: SparsityConfig,
    device: torch.device,
    rows: Rows,
    ranks: Replicas,
    saved: SavedWork | None,
) -> None:
    store = WeightStore(model, device)
    store.open()
    pruning = Pruning(model, config, batches_of(_own_share(rows.calibration)), store, ranks)
    used = "" if arguments.method == "magnitude" else f"{len(rows.calibration)} to calibrate on and "
    _say(f"Rows of {rows.held_out.shape[1]} tokens: {used}{len(rows.held_out)} held out.")
    with store.loading_on_use():
        before = _perplexity(model, rows.held_out, ranks)
    if math.isnan(before):
        raise ValueError(f"{arguments.model} gives NaN before any pruning. In float16, try --dtype float32.")
    _say(f"Held-out perplexity before: {before:.2f}")
    if saved is not None and saved.names():
        _say(f"Going on from an earlier run, which has finished {counted(len(saved.names()), 'layer')}.")
    masks = pruning.run(progress=rank() == 0, solutions=saved)["init_method"].values()
    size = sum(mask.numel() for mask in masks)
    kept = sum(map(count_true, masks))
    _say(f"Pruned {size - kept:,} of the {size:,} weights in {len(masks)} layers ({1 - kept / size:.1%}).")
    with store.loading_on_use():
        _say(f"Held-out perplexity after: {_perplexity(model, rows.held_out, ranks):.2f}")
    store.close()


def _recover(model: nn.Module, teacher: nn.Module, rows: Rows, steps: int) -> None:
    batches = [batch for row in _own_share(rows.recovery).split(1) for batch in batches_of(row)]
    if recover(model, teacher, batches, steps=steps, progress=rank() == 0).step == 0:
        _say("Recovery has found no better weights, so the pruned ones stay.")
    else:
        _say(f"Held-out perplexity after recovery: {_perplexity(model, rows.held_out, Replicas()):.2f}")


@contextmanager
def _naming_saved_work(saved: SavedWork | None) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if saved is not None and saved.names():
            print(f"The finished layers are in {saved.folder}. The same command goes on from there.", file=sys.stderr)
        raise


def _saved_work(
    arguments: argparse.Namespace, config: SparsityConfig, device: torch.device, calibration: Tensor, files: list[Path]
) -> SavedWork | None:
    """The first rank keeps it for all. Pruning by magnitude is too quick to need any."""
    if rank() > 0 or arguments.method == "magnitude":
        return None
    versions = [version(name) for name in ("regrow", "torch", "transformers")]
    settings = config, arguments.dtype, device.type, world_size(), calibration.tolist(), versions
    return SavedWork(arguments.out, files, settings)


def _own_share(rows: Tensor) -> Tensor:
    return rows[rank() :: world_size()]


def _perplexity(model: nn.Module, rows: Tensor, ranks: Replicas) -> float:
    own = _own_share(rows)
    total_loss = len(own) * math.log(perplexity(model, own)) if len(own) else 0.0
    return math.exp(sum(ranks.gather(total_loss)) / len(rows))


def _say(line: str) -> None:
    if rank() == 0:
        print(line, flush=True)


def _check_enough_rows(arguments: argparse.Namespace, rows: Rows) -> None:
    if len(rows.calibration) < world_size():
        raise ValueError(
            f"With {counted(len(rows.calibration), 'row')} there are too few: each of the {world_size()} ranks needs "
            "one. Give more --rows or text."
        )
    if arguments.recover is not None and len(rows.recovery) < 2 * world_size():
        raise ValueError(
            f"{arguments.text} is too short: --recover needs two rows in each process, to train on one and hold one "
            "out. Give a longer text, or a smaller --context."
        )
