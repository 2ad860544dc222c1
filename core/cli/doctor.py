"""`core doctor`. Exits 1 if a plugin is broken, or if none is ready."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import sys
import textwrap

from core.executor.diagnosis import Diagnosis, diagnose
from core.executor.discovery import NO_PLUGIN


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # Vendors' libraries print as they load.
        found = diagnose()
    print(json.dumps(dataclasses.asdict(found), indent=2) if arguments.json else _describe(found))
    return int(found.auto is None or any(plugin.state == "broken" for plugin in found.plugins))


def _describe(found: Diagnosis) -> str:
    lines = [f"{name:13} {version or 'not installed'}" for name, version in found.versions.items()]
    lines.append("")
    for plugin in found.plugins:
        lines.append(f"{plugin.name:13} {plugin.state} ({plugin.distribution})")
        details = plugin.reason or f"{plugin.kernels}; {', '.join(plugin.dtypes)}"
        lines.append(textwrap.indent(f"{details}\n{plugin.traceback or ''}".strip(), " " * 14))
    if not found.plugins:
        lines.append(f"{NO_PLUGIN}.")
    lines += ["", f"--device auto chooses {found.auto or 'nothing'}."]
    lines += [
        f"Warning: {shadow.found} shadows the {shadow.package} that is installed at "
        f"{shadow.installed}. If that is not meant, rename it or work from another folder."
        for shadow in found.shadows
    ]
    return "\n".join(lines)
