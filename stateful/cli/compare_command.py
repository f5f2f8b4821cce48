"""``regrow compare``: one table and one picture over several runs."""

from collections.abc import Sequence
from pathlib import Path

from ..files.atomic import replacing
from ..host.warning import warn
from .comparison import format_table, make_comparison
from .comparison_picture import draw_comparison
from .finished_runs import select_runs
from .messages import clipped, counted, printable

_SOFTWARE = "regrow compare"  # in the picture's metadata, so that a later comparison knows that it may replace the file


def compare(paths: Sequence[Path], out: Path, *, overwrite: bool) -> None:
    _check_destination(out, overwrite)
    selection = select_runs(paths)
    for folder, reason in selection.left_out:
        warn(f"{printable(str(folder))} is left out, because {clipped(reason, 400)}")
    if not selection.runs:
        raise ValueError("None of these runs can be compared. Give folders in which regrow train has finished.")
    comparison = make_comparison(selection)
    print(format_table(comparison))
    with replacing(out) as file:
        draw_comparison(comparison).savefig(file, format="png", metadata={"Software": _SOFTWARE})
    left_out = f", and left out {len(selection.left_out)}" if selection.left_out else ""
    print(f"\nCompared {counted(len(selection.runs), 'run')}{left_out}. The picture is {printable(str(out))}")


def _check_destination(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() != ".png" or out.is_dir():
        raise ValueError(f"--out is '{out}', but must be a file whose name ends in .png.")
    if not out.parent.is_dir():
        raise ValueError(f"--out is '{out}', but there is no folder {out.parent}.")
    if out.exists() and not overwrite:
        with out.open("rb") as file:
            if f"tEXtSoftware\0{_SOFTWARE}".encode() not in file.read(256):
                raise ValueError(f"{out} is not an earlier comparison. Choose another --out, or add --overwrite.")
