"""Helpers that several test modules share."""

import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 120


def write_plugin(folder, device, source, distribution=None):
    """Lay a one-module plugin out as pip would. It is installed once `folder` is on the path."""
    distribution = distribution or f"core-plugin-{device}"
    module = distribution.replace("-", "_")
    info = Path(folder, f"{module}-1.0.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[core.backends]\n{device} = {module}\n")
    Path(folder, f"{module}.py").write_text(textwrap.dedent(source))
    return module


def run_python(*arguments, path=(), cwd=None, env=None, input=None, timeout=300):
    """Run a fresh interpreter, with `path` added to its module path."""
    paths = os.pathsep.join(filter(None, [*map(str, path), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": paths} | (env or {}),
        cwd=cwd,
        input=input,
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def eventually(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {seconds} s"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
