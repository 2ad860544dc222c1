"""In every process that has the stand-in on its path, the plugin sees the test's driver files."""

import os
from pathlib import Path

import tests.startup.sitecustomize  # noqa: F401  This file hides it.
from core_plugin_neuron import host

host.DEVICES = Path(os.environ["STANDIN_ROOT"])
host.SYSFS = host.DEVICES / "sys"
host.CACHE_SHARE = 1 / 2048  # 12 MiB, since the host must hold it.
