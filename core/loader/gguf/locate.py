"""Resolving a model name, such as a path or `repo:Q4_K_M`, to a GGUF file."""

from __future__ import annotations

import glob
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from core.loader.hub import WEIGHT_FILES, ModelSource

PART = re.compile(r"-(\d{5})-of-(\d{5})(\.gguf)$", re.IGNORECASE)
ANY_PART = "-?????-of-?????"
VISION_ENCODER = "*mmproj*"
"""Skipped: vision encoders are published beside a model, under the same quantisation names."""


def find_gguf(source: ModelSource) -> list[Path]:
    """The parts of the file, downloaded if need be. Empty if the model is not GGUF."""
    path = Path(source.name).expanduser().absolute()
    if path.is_file():
        with path.open("rb") as file:
            is_gguf = _is_gguf(path.name) or file.read(4) == b"GGUF"
        return _parts(path) if is_gguf else []
    if path.is_dir():
        saved = any(any(path.glob(f"{name}*")) for name in WEIGHT_FILES)
        found = [] if saved else _models(path, "*")
        return _only_model(source.name, path, found) if found else []

    place, colon, choice = source.name.rpartition(":")
    if not colon:
        if not _is_gguf(source.name):
            return []
        *owner_and_name, choice = source.name.split("/", 2)
        place = "/".join(owner_and_name)
        if len(owner_and_name) < 2 or place.startswith((".", "/", "~")) or path.parent.is_dir():
            raise ValueError(f"The file {source.name} does not exist; check the path")
    if not place or not choice:
        return []
    patterns = _patterns(choice)
    source = replace(source, name=place)
    if not source.is_local and not _is_gguf(choice):  # Check before downloading gigabytes.
        _refuse_several(place, _matching(source.listing(), patterns))
    folder = source.fetch(patterns, ignore=[VISION_ENCODER])
    present = _models(folder, "**/*")
    if not (found := _matching(present, patterns)):
        others = f", only {', '.join(present)}" if present and source.is_local else ""
        raise ValueError(
            f"{place} has no GGUF file for {choice!r}{others}; check the spelling against its "
            "files. Offline, only those downloaded earlier are found"
        )
    return _only_model(place, folder, found)


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _patterns(choice: str) -> list[str]:
    """Glob patterns for a file name, or for names that end in a quantisation, in either case."""
    if _is_gguf(choice):
        return [PART.sub(rf"{ANY_PART}\3", glob.escape(choice))]
    tag = "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else glob.escape(c) for c in choice)
    return [f"{start}{tag}{end}.gguf" for start in ("", "*[-._/]") for end in ("", ANY_PART)]


def _models(folder: Path, pattern: str) -> list[str]:
    names = (path.relative_to(folder).as_posix() for path in folder.glob(pattern))
    return sorted(n for n in names if _is_gguf(n) and not fnmatchcase(n, VISION_ENCODER))


def _matching(names: list[str], patterns: list[str]) -> list[str]:
    models = (name for name in names if not fnmatchcase(name, VISION_ENCODER))
    return [name for name in models if any(fnmatchcase(name, each) for each in patterns)]


def _only_model(place: str, folder: Path, names: list[str]) -> list[Path]:
    _refuse_several(place, names)
    return _parts(folder / names[0])


def _refuse_several(place: str, names: list[str]) -> None:
    firsts = sorted({PART.sub(r"-00001-of-\2\3", name) for name in names})
    if len(firsts) > 1:
        raise ValueError(
            f"{place} has several GGUF models ({', '.join(firsts)}); "
            f"name one, as in {place}/{firsts[0]}"
        )


def _parts(path: Path) -> list[Path]:
    if not (match := PART.search(path.name)) or not (count := int(match[2])):
        return [path]
    names = (PART.sub(rf"-{number:05}-of-\2\3", path.name) for number in range(1, count + 1))
    paths = [path.with_name(name) for name in names]
    if missing := next((each for each in paths if not each.is_file()), None):
        raise ValueError(f"{missing} is missing; download all {count} parts of the model")
    return paths
