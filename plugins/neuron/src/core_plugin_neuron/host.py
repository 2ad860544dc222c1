"""The NeuronCores of this host, found without starting the Neuron runtime."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
from pathlib import Path
from typing import NamedTuple

from core.plugin import Rank

DEVICES = Path("/dev")
SYSFS = Path("/sys/devices/virtual/neuron_device")
VISIBLE = "NEURON_RT_VISIBLE_CORES"
PAIRING = "NEURON_LOGICAL_NC_CONFIG"
SDK = {"torch_xla": "torch-xla", "libneuronxla": "libneuronxla", "neuronxcc": "neuronx-cc"}
"""The packages of the XLA path, by the module that each provides."""
CACHE_SHARE = 0.27
"""AWS allows 30% of a budget of 90%: with more, the compiler finds some graphs too large."""
XLA_RELEASE = "torch-neuronx==2.9.* (Neuron SDK 2.31)"
NATIVE_RELEASE = "torch-neuronx==2.14.* (Neuron SDK 2.33 or later)"


class Chip(NamedTuple):
    name: str
    cores: int
    memory: int
    """In bytes, over all its cores."""
    groups: tuple[int, ...]
    """The sizes of a tensor-parallel group that AWS lists, if it has a list."""
    native: bool = False
    """Whether the native path supports it."""
    pairs: bool = False
    """Whether two cores make a logical one, unless `PAIRING` is 1."""

    @property
    def logical_cores(self) -> int:
        return self.cores // 2 if self.pairs and os.environ.get(PAIRING) != "1" else self.cores


CHIPS = (
    Chip("Inferentia2", 2, 32 << 30, (1, 2, 4, 8, 24)),
    Chip("Trainium1", 2, 32 << 30, (1, 2, 8, 16, 32)),
    Chip("Trainium2", 8, 96 << 30, (1, 2, 4, 8, 16, 32, 64), native=True, pairs=True),
    Chip("Trainium3", 8, 144 << 30, (), native=True, pairs=True),
)


def dry_run() -> bool:
    """Whether XLA's CPU device stands in for the NeuronCores."""
    return os.environ.get("PJRT_DEVICE") == "CPU"


def native() -> bool:
    """Whether torch-neuronx is the native product, which took the name of the one built on XLA."""
    try:
        points = importlib.metadata.distribution("torch-neuronx").entry_points
    except importlib.metadata.PackageNotFoundError:
        return False
    return not dry_run() and "neuron" in points.select(group="torch_dynamo_backends").names


def probe() -> str | None:
    if dry_run():
        found = importlib.util.find_spec("torch_xla")
        return None if found else "PJRT_DEVICE=CPU asks for a dry run, which needs torch-xla"
    if not _devices():
        return (
            f"there is no {DEVICES}/neuron* device. It needs an Inf2 or Trn instance with the "
            "driver aws-neuronx-dkms; give a container --device=/dev/neuron0"
        )
    try:
        visible_cores()
        return _fault_of_software(chip())
    except (OSError, ValueError) as error:
        return str(error)


def _fault_of_software(chip: Chip) -> str | None:
    is_native = native()
    remedy = (
        f"for {chip.name}, install {NATIVE_RELEASE if chip.native else XLA_RELEASE} and its "
        "neuronx-cc from AWS's package index, or use that environment of a Neuron image"
    )
    if is_native and not chip.native:
        return f"this torch-neuronx is the native one, which needs Trainium2 or later; {remedy}"
    modules = ["neuronxcc"] if is_native else SDK
    if missing := [SDK[module] for module in modules if not importlib.util.find_spec(module)]:
        if chip.native and not is_native:  # The XLA path runs there too, but AWS has retired it.
            return f"there is no native torch-neuronx; {remedy}"
        return f"the Neuron SDK is incomplete, with no {' or '.join(missing)}; {remedy}"
    if not is_native and (wanted := os.environ.get("PJRT_DEVICE", "NEURON")) != "NEURON":
        return f"PJRT_DEVICE is {wanted!r}; unset it, or set it to NEURON"
    return None


def chip() -> Chip:
    """All the chips of a host are alike."""
    name = (SYSFS / _devices()[0] / "info/architecture/device_name").read_text().strip()
    for known in CHIPS:
        if known.name == name:
            return known
    raise ValueError(f"the chip is {name}, but it runs on {', '.join(c.name for c in CHIPS)}")


def visible_cores() -> list[int]:
    """The logical cores that this process may take."""
    count, given = len(_devices()) * chip().logical_cores, os.environ.get(VISIBLE, "")
    if not given:
        return list(range(count))
    cores: list[int] = []
    for part in given.split(","):
        span = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        if not span or not int(span[1]) <= int(span[2] or span[1]) < count:
            raise ValueError(
                f"{VISIBLE} is {given!r}; it must name cores from 0 to {count - 1}, "
                "such as 0-1, or be unset"
            )
        cores += range(int(span[1]), int(span[2] or span[1]) + 1)
    return list(dict.fromkeys(cores))


def core_count() -> int | None:
    return None if dry_run() else len(visible_cores())


def place_of(rank: Rank) -> tuple[int, int]:
    """Its index among its model's ranks on this host, and their number."""
    hosts = rank.hosts or ("",) * rank.size
    return hosts[: rank.index].count(hosts[rank.index]), hosts.count(hosts[rank.index])


def rank_environment(rank: Rank) -> dict[str, str]:
    """One process a core. On XLA, the rest is as torch-xla's own launcher arranges it."""
    if dry_run() or not _devices():  # The probe, which comes next, says what is missing.
        return {}
    core = {VISIBLE: str((rank.devices or visible_cores())[rank.local_index])}
    if native():
        return core
    index, count = place_of(rank)
    return core | {
        "NEURON_PJRT_PROCESS_INDEX": str(rank.index),
        "NEURON_PJRT_PROCESSES_NUM_DEVICES": ",".join("1" * rank.size),
        "PJRT_LOCAL_PROCESS_RANK": str(index),
        "PJRT_LOCAL_PROCESS_COUNT": str(count),
    }


def _devices() -> list[str]:
    return sorted(path.name for path in DEVICES.glob("neuron[0-9]*"))
