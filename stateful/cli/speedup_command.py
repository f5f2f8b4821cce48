"""``regrow prune --speedup``: compress a pretrained text model, and write it as a Transformers folder."""

import argparse
from typing import Any

import torch
from torch import nn

from ..host.extras import require
from ..model.transformers.language_models import perplexity
from ..pruning.compression import compress
from ..pruning.compression_report import Compression, CompressionError
from ..training.distributed import choose_device
from . import output_folder
from .memory import check_room_to_compress, check_room_to_recover
from .messages import RunFailed
from .text_batches import Batches, batches_of_rows, batches_of_texts


def speed_up_model(arguments: argparse.Namespace) -> None:
    """Run ``regrow prune --speedup``. All input is checked before the long work, the cheapest checks first."""
    name, device = arguments.model, choose_device(arguments.device)
    output_folder.check_can_write(arguments.out)
    earlier_partials = output_folder.partial_folders(arguments.out)
    require("regrow prune", "transformers", "accelerate", "tqdm", extra="transformers")
    from ..model.transformers import architectures, pretrained

    with pretrained.quiet():
        config, extra_files = pretrained.load_config(name), pretrained.extra_files(name)
        model_class = architectures.text_model_class(name, config, "1_Pooling/config.json" in extra_files)
        tokenizer, test_rows = pretrained.load_tokenizer(name), None
        if model_class.can_generate():
            batches, test_rows = batches_of_rows(arguments, tokenizer, config.get_text_config())
        else:
            with_masks = architectures.fills_masks(model_class)
            batches = batches_of_texts(arguments, tokenizer, config.get_text_config(), with_masks)
        model = pretrained.load_as(name, model_class, arguments.dtype)
        check_room_to_compress(model, device)
        if arguments.recover is not None:
            check_room_to_recover(model, device)
        small, report = _compress(arguments, model, batches, device)
        print(report)
        if test_rows is not None:
            before, after = perplexity(model, test_rows), perplexity(small, test_rows)
            print(f"Held-out perplexity: {before:.2f} before, and {after:.2f} after.")
        output_folder.remove_leftovers(earlier_partials)
        with output_folder.new_folder(arguments.out) as folder:
            pretrained.save_folder(small, tokenizer, extra_files, folder)
    load, out = f"transformers.{model_class.__name__}.from_pretrained", str(arguments.out)
    call = f"{load}({out!r})" if report.is_portable else f"regrow.load_shrunk({load}({name!r}), {out!r})"
    print(f"Wrote {out}. Load it with {call}")


def _compress(
    arguments: argparse.Namespace, model: nn.Module, batches: Batches, device: torch.device
) -> tuple[Any, Compression]:
    rows = [batch["input_ids"] for batch in batches]
    size, longest = len(rows[0]), max(ids.shape[1] for ids in rows)
    print(f"{sum(map(len, rows))} rows of up to {longest} tokens, in batches of {size}.", flush=True)
    try:
        return compress(
            model.to(device),
            batches if arguments.rows else iter(batches),  # all of a list calibrate, and of an iterator only the first
            speedup=arguments.speedup,
            steps=arguments.recover or 0,
            exclude=arguments.exclude,
            portable=not arguments.no_portable,
        )
    except torch.OutOfMemoryError:
        raise RunFailed(f"{device} has run out of memory. Try a smaller --context, or --dtype bfloat16.") from None
    except CompressionError as error:
        raise RunFailed(
            f"The result agrees with the original at only {error.report.agreement:.1%}, where chance gives "
            f"{error.report.chance:.1%}, so nothing was written. Try a smaller --speedup, more text, more steps of "
            "--recover, or --no-portable."
        ) from None
