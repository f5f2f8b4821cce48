"""Size thresholds, drawn small, and the kind of kernels, so that small tensors take every route that large ones do."""

import contextlib
import os
import sys
from unittest import mock

from hypothesis import strategies as st

# The first value of each is a stand-in for "as shipped".
CHOICES = {
    "TILE": [None, 64, 512, 4096],
    "SMALL": [None, 0, 100],
    "_GATHER_BELOW_DENSITY": [None, 1.0],
    "_TILE": [None, 56, 300],
    "_BATCH_TILE": [None, 4],
    "_LONG_ROW": [None, 16],
    "_BLOCK": [None, 64],
    "COMPILED_FROM": [None, 0],
    "_TILED_FROM": [None, 0],
}
KERNELS = st.sampled_from([None, "portable"])
thresholds = st.fixed_dictionaries(
    {"REGROW_KERNELS": KERNELS, **{name: st.sampled_from(values) for name, values in CHOICES.items()}}
)


@contextlib.contextmanager
def using(drawn):
    """Set each threshold in every module of regrow that has it."""
    modules = [module for name, module in sys.modules.items() if name.startswith("regrow.")]
    with contextlib.ExitStack() as stack:
        if drawn["REGROW_KERNELS"]:
            stack.enter_context(mock.patch.dict(os.environ, REGROW_KERNELS=drawn["REGROW_KERNELS"]))
        for name in CHOICES:
            holders = [module for module in modules if name in vars(module)]
            assert holders, f"no module has the threshold {name}"
            for module in holders if drawn[name] is not None else ():
                stack.enter_context(mock.patch.object(module, name, drawn[name]))
        yield
