"""`core new-plugin NAME`"""

from __future__ import annotations

import argparse
import re
import shlex
import string
from pathlib import Path

from core.plugin import API_VERSION
from core.version import __version__

NAME = re.compile(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*")
TEMPLATE = Path(__file__).with_name("template")
VARIANTS = {
    "torch": {"dependency": "torch>=2.1", "page": "writing-a-backend.md"},
    "numpy": {"dependency": "numpy>=1.25", "page": "backends-without-torch.md"},
}
"""Each is a folder of the template, which is written together with the folder `common`."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="the device's name, as users will pass it to --device")
    parser.add_argument("--folder", type=Path, help="where to write it (./core-plugin-NAME)")
    parser.add_argument(
        "--no-torch", action="store_true", help="start from numpy, for a runtime other than torch"
    )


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

    variant = "numpy" if arguments.no_torch else "torch"
    values = {"name": name, "distribution": distribution, "package": package, **VARIANTS[variant]}
    values |= {"api": str(API_VERSION), "version": __version__}
    for root in TEMPLATE / "common", TEMPLATE / variant:
        for source in root.rglob("*.in"):
            parts = source.relative_to(root).with_suffix("").parts
            target = folder.joinpath(*(package if part == "package" else part for part in parts))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(string.Template(source.read_text()).substitute(values))
    place = shlex.quote(str(folder.absolute()))
    print(f"Wrote {folder}. Next:\n  pip install -e {place}\n  core conformance {name}")
