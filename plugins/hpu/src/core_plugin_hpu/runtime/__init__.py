"""All that needs torch or Intel's bridge.

The bridge fixes its mode when it is imported, which `import torch` can cause. So its environment is
set here, ahead of every module in this package. The user's own values win.
"""

import logging
import os
import sys

from core.plugin import cache_folder

log = logging.getLogger(__name__)

RECIPES = "PT_HPU_RECIPE_CACHE_CONFIG"
RECIPE_MEGABYTES = 8192


def _choose_mode() -> None:
    if (mode := os.environ.setdefault("PT_HPU_LAZY_MODE", "0")) not in ("0", "1"):
        raise ValueError(
            f"PT_HPU_LAZY_MODE is {mode!r}; use 0 for torch.compile, or 1 for HPU graphs"
        )
    os.environ.setdefault("PT_HPU_WEIGHT_SHARING", "0")  # It patches every torch module.
    if mode == "1":  # Without it, an HPU graph cannot hold a collective.
        os.environ.setdefault("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")


def _keep_recipes() -> None:
    """The bridge's cache of compiled graphs, as "folder,clear it first,megabytes"."""
    folder = cache_folder() / "hpu"
    try:
        if "," in str(folder):
            raise OSError("the bridge cannot take a path with a comma")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.warning(
            "Every start will compile afresh, as %s cannot be used (%s); set CORE_CACHE_DIR",
            *(folder, error),
        )
    else:
        os.environ[RECIPES] = f"{folder},False,{RECIPE_MEGABYTES}"


if "habana_frameworks.torch" not in sys.modules:  # Once it is loaded, the mode is fixed.
    _choose_mode()
if RECIPES not in os.environ:
    _keep_recipes()
