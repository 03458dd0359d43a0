"""The `torchflow` process, and `python -m torchflow`."""

import atexit
import gc
import sys

from torchflow.cli import main


def run() -> None:
    # Torch's modules make many objects. Searching them for cycles, again and again during
    # the imports and once more at the exit, takes longer than a small job does.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    sys.exit(main())


if __name__ == "__main__":
    run()
