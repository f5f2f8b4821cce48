"""The build backend: setuptools', with an editable install that type checkers can follow and that sees new files.

No folder of the checkout is laid out as the package is. setuptools would bridge that with an import hook, which type
checkers do not run. Its strict mode builds a tree of links instead, but one link for each file, so a file that is added
later would be missing. Here that tree gets one link for each of the two source folders.
"""

import shutil
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403


def build_editable(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    """Build the wheel for ``pip install --editable``. The working directory is the checkout."""
    settings = {"editable_mode": "strict", **(config_settings or {})}
    wheel = build_meta.build_editable(wheel_directory, settings, metadata_directory)
    for tree in Path("build").glob("__editable__.regrow-*/regrow"):
        for name in ("pure", "stateful"):
            folder = tree / name
            # The file is no link if the folder is one already, or if the system has no symbolic links.
            if (folder / "__init__.py").is_symlink():
                shutil.rmtree(folder)
                folder.symlink_to(Path(name).resolve(), target_is_directory=True)
    return wheel
