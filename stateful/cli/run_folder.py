"""The folder of one run: what it holds, and the checks that keep one run from overwriting another."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from ..files.atomic import remove_leftovers, replacing
from .config import for_new_run, has_every_key, load_config, read_run_checkpoint
from .config_keys import FREE_ON_RESUME, paths_of
from .config_values import Config, first_difference
from .environment import expanded, without_secrets
from .overrides import Override
from .yaml_file import format_yaml, read_yaml

RUNS = Path("runs")
CONFIG, CHECKPOINT, MODEL, SHRUNK = "config.yaml", "checkpoint.pt", "model.pt", "shrunk.pt"
METRICS, PICTURE, TENSORBOARD = "metrics.jsonl", "summary.png", "tensorboard"
# A restart deletes in this order, so that a kill halfway never leaves a checkpoint beside another run's config.
_RESULTS = (CHECKPOINT, MODEL, SHRUNK, METRICS, PICTURE, TENSORBOARD)


def find_run(config_path: Path | None, overrides: Sequence[Override], out: Path | None) -> Path:
    """Return the run to resume: ``out``, the run that saved this config, or the latest one that has it."""
    changes_results = any(path[0] not in FREE_ON_RESUME for path, _ in overrides)
    describes_a_run = config_path is not None or changes_results
    if out is not None:
        if not describes_a_run and not (out / CONFIG).exists():
            raise ValueError(f"There is no run to resume in {out}: it has no {CONFIG}.")
        return out
    config = load_config(config_path, overrides) if describes_a_run else None
    is_saved = config_path is not None and config_path.name == CONFIG and is_run(config_path.parent)
    if is_saved and config_path and config and has_config(config_path.parent, config):
        return config_path.parent
    for number in sorted(_numbers(), reverse=True):
        folder = RUNS / str(number)
        if not (folder / CONFIG).exists():
            continue
        with contextlib.suppress(ValueError):
            if config is None or has_config(folder, config) or has_config(folder, for_new_run(config)):
                return folder
    which = ("" if config_path is None else f" of {config_path}") + (" with these overrides" if changes_results else "")
    raise ValueError(f"There is no run{which} to resume in {RUNS}/. Name its folder with --out, or leave out --resume.")


def has_config(folder: Path, config: Config) -> bool:
    """Whether the folder's run was saved with ``config`` as it is."""
    try:
        return _difference(config, load_config(folder / CONFIG)) is None
    except (ValueError, FileNotFoundError):
        return False


def check_code_is_elsewhere(folder: Path, config: Config) -> None:
    """A folder that was received from someone else must not decide that its own code is run."""
    code = expanded(config)["code_folder"]
    if code is not None and Path(os.path.realpath(code)).is_relative_to(os.path.realpath(folder)):
        raise ValueError(
            f"The run in {folder} would import code from its own folder. If you trust that code, add "
            f"--set code_folder={config['code_folder']}."
        )


def check(folder: Path, config: Config, config_path: Path | None, *, resume: bool, overwrite: bool) -> int | None:
    """Refuse a run that may not use ``folder``. Return the step of the checkpoint that it goes on from, if any."""
    existing = [name for name in (*_RESULTS, CONFIG) if (folder / name).exists()]
    is_source = CONFIG in existing and config_path is not None and config_path.samefile(folder / CONFIG)
    if is_source and not is_run(folder) and not _is_written_in_full(folder / CONFIG):
        raise ValueError(f"The run would save its own {CONFIG} over {config_path}. Choose another --out.")
    if resume and CHECKPOINT in existing:
        return _check_resumable(folder, config)
    _check_inputs_survive(folder, expanded(config))
    if resume and existing:
        if MODEL in existing or CONFIG not in existing:
            raise ValueError(f"Cannot resume {folder}: it has no {CHECKPOINT}. Start again with --overwrite.")
        _check_same_run(folder, config, load_config(folder / CONFIG))
    elif existing and not overwrite:
        raise ValueError(
            f"{folder} already holds {existing[0]}. Continue it with --resume, start again with --overwrite, or choose "
            "another --out."
        )
    return None


def prepare(folder: Path, config: Config, step: int | None) -> None:
    """Set the folder up for a run from the checkpoint at ``step``, or for a new one."""
    if step == 0:  # nothing is logged before step 0, and the run logs that step again
        _delete(folder, (METRICS, TENSORBOARD))
    elif step is None:
        _delete(folder, _RESULTS)
        with replacing(folder / CONFIG) as file:
            file.write(format_yaml(config).encode())


def _check_resumable(folder: Path, config: Config) -> int:
    """Return the step of the folder's checkpoint, if a run of ``config`` saved it and none of its state is missing."""
    path = folder / CHECKPOINT
    checkpoint, saved = read_run_checkpoint(path)
    _check_same_run(folder, config, saved)
    optimizer = checkpoint.get("optimizer")
    present = {
        "optimizer": isinstance(optimizer, dict),
        "sparsity": config["sparsity"] is None or (isinstance(optimizer, dict) and bool(optimizer.get("sparsity"))),
        "schedulers": len(checkpoint.get("schedulers", [])) == len(config["schedules"]),
    }
    for key, is_present in present.items():
        if not is_present:
            raise ValueError(f"Cannot resume {path}: its {key!r} is missing or damaged.")
    return checkpoint["step"]


def new_folder() -> Path:
    """Make the next numbered folder. Of two runs that start together, each gets its own."""
    RUNS.mkdir(exist_ok=True)
    for number in itertools.count(max(_numbers(), default=0) + 1):
        with contextlib.suppress(FileExistsError):
            (RUNS / str(number)).mkdir()
            break
    return RUNS / str(number)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock ``folder`` against other runs. The system releases the lock if the process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise ValueError(f"Another run is writing to {folder}. Wait for it to end, or choose another --out.") from None
    with lock, _as_private_as_before(folder):
        for name in (*_RESULTS, CONFIG):
            remove_leftovers(folder / name)
        yield


@contextlib.contextmanager
def _as_private_as_before(folder: Path) -> Iterator[None]:
    """Create no file that is open to more users than the results in ``folder``, which a restart deletes."""
    umask = narrowed = os.umask(0o077)
    try:
        for path in filter(Path.exists, (folder / name for name in _RESULTS)):
            narrowed |= ~path.stat().st_mode & 0o066
        os.umask(narrowed)
        yield
    finally:
        os.umask(umask)


def _difference(config: Config, saved: Config) -> str | None:
    """A checkpoint loads whichever layers are converted, so ``sparse_layers`` may differ too."""
    return first_difference(config, saved | {key: config[key] for key in (*FREE_ON_RESUME, "sparse_layers")})


def _check_same_run(folder: Path, config: Config, saved: Config) -> None:
    if difference := _difference(without_secrets(config), without_secrets(saved)):
        raise ValueError(f"Cannot resume {folder} with another config: {difference}.")


def _check_inputs_survive(folder: Path, config: Config) -> None:
    """Refuse a run that would delete or replace a file that its own config reads."""
    here = Path(os.path.realpath(folder))
    for key, given in paths_of(config).items():
        path = Path(os.path.realpath(given))
        is_own_checkpoint = key == "weights" and path == here  # a run's folder stands for its checkpoint
        if is_own_checkpoint or any(path.is_relative_to(here / name) for name in _RESULTS):
            raise ValueError(
                f"{key} is {path}, which a run in {folder} would replace. Choose another --out, or copy it elsewhere."
            )


def _delete(folder: Path, names: tuple[str, ...]) -> None:
    for name in names:
        if name == TENSORBOARD and (folder / name).is_dir():
            shutil.rmtree(folder / name)
        else:
            (folder / name).unlink(missing_ok=True)


def is_run(folder: Path) -> bool:
    """Whether training has begun in ``folder``. One that cannot be read is no run."""
    return any(os.access(folder / name, os.F_OK) for name in (CHECKPOINT, METRICS))


def _is_written_in_full(path: Path) -> bool:
    """Whether the file is as a run saves it, in this release or an earlier one, so that none of it is the user's."""
    document = read_yaml(path)
    return has_every_key(document) and path.read_bytes() == format_yaml(document).encode()


def _numbers() -> list[int]:
    return [int(path.name) for path in RUNS.glob("*") if path.name.isascii() and path.name.isdigit()]
