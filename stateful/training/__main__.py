"""``python -m regrow.stateful.training`` is the ``regrow`` command, in the form that ``torchrun -m`` takes."""

import sys

from ..cli import main

if __name__ == "__main__":
    sys.exit(main())
