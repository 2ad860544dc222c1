"""Finding this host's cards, and giving each rank its own, without starting any."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path

from core.plugin import Rank

ROOT = Path("/")
VISIBLE = "HABANA_VISIBLE_MODULES"
MODULE = "HLS_MODULE_ID"


def probe() -> str | None:
    present, missing = _present(), []
    if not present:
        missing.append(
            "there is no Gaudi card under /dev/accel (load the habanalabs driver, and start a "
            "container with --runtime=habana)"
        )
    if importlib.util.find_spec("habana_frameworks") is None:
        missing.append(
            "this Python has no habana_frameworks (install the Intel Gaudi software's PyTorch, or "
            "use Intel's image)"
        )
    if missing:
        return ", and ".join(missing)
    visible = _visible()
    if not set(visible) <= set(present) or len(set(visible)) < len(visible):
        return (
            f"{VISIBLE} is {os.environ[VISIBLE]!r}; list each module at most once, out of "
            f"{','.join(present)}"
        )
    return None


def count() -> int:
    return len(_visible())


def kind() -> str:
    """Such as "GAUDI2". All the cards of a host are alike."""
    return _attribute(_cards()[0], "device_type")


def environment(rank: Rank) -> dict[str, str]:
    """The variables that the bridge reads on import. A single rank uses `confine` instead."""
    if rank.local_size == 1 and not rank.devices:
        return {}
    modules = _allotted(rank.devices) if rank.devices else _visible()
    if rank.local_index >= len(modules):
        raise ValueError(
            f"{rank.local_size} ranks need a Gaudi card each, but this host offers "
            f"{len(modules)}; use fewer ranks, or list more modules in {VISIBLE}"
        )
    return {
        VISIBLE: ",".join(modules),
        MODULE: modules[rank.local_index],  # Or an inherited one would serve every rank.
        "LOCAL_RANK": str(rank.local_index),
        "RANK": str(rank.index),
        "WORLD_SIZE": str(rank.size),
    }


def confine() -> None:
    """Unless it is given one module, the bridge asks for any free card, listed or not."""
    if os.environ.get(VISIBLE):
        os.environ.setdefault(MODULE, _visible()[0])


def _allotted(devices: tuple[str, ...]) -> list[str]:
    """Unless it was started with a list of modules, Ray numbers a host's cards from 0."""
    present = _present()
    if set(devices) <= set(present) or not set(devices) <= set(map(str, range(len(present)))):
        return list(devices)
    return [present[int(device)] for device in devices]


def _visible() -> list[str]:
    listed = os.environ.get(VISIBLE)
    return [module.strip() for module in listed.split(",")] if listed else _present()


def _present() -> list[str]:
    """Module ids, which need not follow the numbers of the device files."""
    modules = [_attribute(x, "module_id") or x.name.removeprefix("accel") for x in _cards()]
    return sorted(modules, key=int)


def _cards() -> list[Path]:
    """A container sees all of the host's cards in sysfs, but has device files only for its own."""
    return [
        card
        for card in (ROOT / "sys/class/accel").glob("accel[0-9]*")
        if _attribute(card, "device_type").upper().startswith("GAUDI")
        and (ROOT / "dev/accel" / card.name).exists()
    ]


def _attribute(card: Path, name: str) -> str:
    try:
        return (card / "device" / name).read_text().strip()
    except OSError:  # Another vendor's accelerator, or an older driver.
        return ""
