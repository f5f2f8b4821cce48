"""The files that sentence-transformers keeps beside a model of Transformers."""

from pathlib import Path

from huggingface_hub import snapshot_download

_PATTERNS = ["modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "[0-9]*_*/**"]


def sentence_files(name: str) -> dict[str, Path]:
    """The settings, and the files of the modules that follow the model, such as ``1_Pooling/config.json``."""
    folder = Path(name if Path(name).exists() else snapshot_download(name, allow_patterns=_PATTERNS))
    paths = [path for pattern in _PATTERNS for path in folder.glob(pattern.replace("**", "**/*")) if path.is_file()]
    return {path.relative_to(folder).as_posix(): path for path in paths}
