"""Every Python that a test starts imports this, since conftest.py puts it on the path.

The garbage collector would take a third of a short process's time, to walk what it has imported.
"""

import atexit
import gc
import os
import sys

IMPORTED = 600_000
"""About as many objects as torch and transformers have. The first collection waits for them."""

USUAL = gc.get_threshold()


def collect_as_usual(phase, info):
    gc.callbacks.remove(collect_as_usual)
    if gc.get_threshold()[0] == IMPORTED:  # Or the process has chosen its own, as pytest's do.
        gc.set_threshold(*USUAL)


def skip_the_last_collections():
    if "triton" not in sys.modules:  # It reports its frozen objects as leaks.
        gc.freeze()


if not os.environ.get("TEST_USUAL_COLLECTOR"):
    gc.set_threshold(IMPORTED)
    gc.callbacks.append(collect_as_usual)
    atexit.register(skip_the_last_collections)
