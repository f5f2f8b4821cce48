"""At which steps a config updates its masks."""

from collections.abc import Iterable

from torch import Tensor

from ..scalars import Step, as_int
from ..schedules.updates import FreqSchedule, ListSchedule, is_gmp_update_step
from .parsed import ParsedConfig


def is_update_step(config: ParsedConfig, step: Step) -> Tensor | bool:
    """Whether the masks change when the count of steps reaches ``step``.

    An algorithm with dense phases updates where one begins or ends. One that prunes makes a last update at ``stop``,
    so that it reaches its final sparsity.
    """
    algorithm, update, step = config.algorithm, config.update, as_int(step)
    if algorithm is None:
        return False
    if algorithm.is_dense_step is not None and config.total_steps is not None:
        is_dense = algorithm.is_dense_step
        return is_dense(step, config.total_steps) != is_dense(step - 1, config.total_steps)
    if update is None:
        return True
    if type(update) is FreqSchedule and algorithm.prunes:
        return is_gmp_update_step(step, update.freq, update.start, update.stop)
    return update(step) if callable(update) else update


def last_update(config: ParsedConfig, steps: int | None = None) -> int | None:
    """The step of the last mask update in a run of ``steps``, or 0 if there is none.

    Without ``steps``, the result is ``None`` if updates never stop, or if a user's own schedule decides.
    """
    ends = [steps, config.total_steps]
    if type(config.update) in (FreqSchedule, ListSchedule):
        ends.append(vars(config.update)["stop"])
    known = [end for end in ends if end is not None]
    if not known:
        return None
    end = min(known)
    candidates: Iterable[int] = range(end, 0, -1)
    if type(config.update) is FreqSchedule:  # only these three can be the last, so a long run is not searched
        freq = config.update.freq
        multiple = end - (end - config.update.start) % freq
        candidates = [step for step in (end, multiple, multiple - freq) if step > 0]
    return next((step for step in candidates if is_update_step(config, step)), 0)
