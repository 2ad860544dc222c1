"""In every process that has the stand-in on its path, the plugin sees the test's cards."""

import os
from pathlib import Path

import tests.startup.sitecustomize  # noqa: F401  This file hides it.
from core_plugin_hpu import cards

cards.ROOT = Path(os.environ["STANDIN_ROOT"])
