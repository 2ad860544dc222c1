"""`core doctor`. Exits 1 if a plugin is broken, or if none is ready."""

from __future__ import annotations

import argparse
import dataclasses
import json
import textwrap

from core.executor.diagnosis import Diagnosis, diagnose
from core.executor.discovery import NO_PLUGIN

MAX_TIMEOUT = 24 * 3600


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--timeout",
        type=float,
        default=30.0,
        metavar="SECONDS",
        help="how long a plugin may take over one action, such as starting (30)",
    )


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.timeout <= MAX_TIMEOUT:
        raise ValueError(f"--timeout must be above 0 and at most {MAX_TIMEOUT} seconds")
    found = diagnose(arguments.timeout)
    print(json.dumps(dataclasses.asdict(found), indent=2) if arguments.json else _describe(found))
    return int(found.auto is None or any(plugin.state == "broken" for plugin in found.plugins))


def _describe(found: Diagnosis) -> str:
    lines = [f"{name:13} {version or 'not installed'}" for name, version in found.versions.items()]
    lines.append("")
    for plugin in found.plugins:
        lines.append(f"{plugin.name:13} {plugin.state} ({plugin.distribution})")
        details = plugin.reason or f"{plugin.kernels}; {', '.join(plugin.dtypes)}"
        printed = plugin.output and f"It printed:\n{textwrap.indent(plugin.output, '  ')}"
        for text in filter(None, [details, printed, plugin.traceback]):
            lines.append(textwrap.indent(text.strip(), " " * 14))
    if not found.plugins:
        lines.append(f"{NO_PLUGIN}.")
    lines += ["", f"--device auto chooses {found.auto or 'nothing'}."]
    lines += [
        f"Warning: {shadow.found} shadows the {shadow.package} that is installed at "
        f"{shadow.installed}. If that is not meant, rename it or work from another folder."
        for shadow in found.shadows
    ]
    return "\n".join(lines)
