"""`core new-plugin NAME`"""

from __future__ import annotations

import argparse
import re
import shlex
import string
from pathlib import Path

from core.plugin import API_VERSION

NAME = re.compile(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*")
TEMPLATE = Path(__file__).with_name("template")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the device's name, as users will pass it to --device")
    parser.add_argument("--folder", type=Path, help="where to write it (./core-plugin-NAME)")


def run(arguments: argparse.Namespace) -> None:
    name = arguments.name
    if not NAME.fullmatch(name) or len(name) > 40 or name == "auto":
        raise ValueError(
            f"{name!r} cannot name a device; use up to 40 lower-case letters, digits, - and _, "
            'starting with a letter, and not "auto"'
        )
    distribution = f"core-plugin-{name.replace('_', '-')}"
    package = distribution.replace("-", "_")
    folder = arguments.folder or Path(distribution)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ValueError(f"{folder} already exists; remove it, or pass another --folder")

    values = {"name": name, "distribution": distribution, "package": package, "api": API_VERSION}
    for source in TEMPLATE.rglob("*.in"):
        parts = source.relative_to(TEMPLATE).with_suffix("").parts
        target = folder.joinpath(*(package if part == "package" else part for part in parts))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(string.Template(source.read_text()).substitute(values))
    place = shlex.quote(str(folder.absolute()))
    print(f"Wrote {folder}. Next:\n  pip install -e {place}\n  core conformance {name}")
