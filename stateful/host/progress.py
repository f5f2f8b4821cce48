"""A progress bar on standard error, if tqdm is installed."""

import contextlib
from collections.abc import Callable, Iterator
from importlib.util import find_spec


@contextlib.contextmanager
def progress_bar(title: str, total: int, unit: str, is_wanted: bool) -> Iterator[Callable[[str], object]]:
    """Gives the function to call after each finished unit, with a remark to show beside the bar."""
    if not is_wanted or find_spec("tqdm") is None:
        yield lambda remark: None
        return
    from tqdm import tqdm

    with tqdm(total=total, desc=title, unit=unit, smoothing=0, dynamic_ncols=True) as bar:

        def count_one(remark: str) -> None:
            bar.set_postfix_str(remark, refresh=False)
            bar.update()

        yield count_one
