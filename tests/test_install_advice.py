"""No message or page has users install a name that is, or could become, a stranger's on PyPI."""

import re

import pytest

from tests.support import ROOT

PUBLISHED = {
    "lm-eval", "opentelemetry-exporter-otlp", "opentelemetry-sdk", "pillow", "ray", "torch",
    "transformers", "numpy", "build", "pytest",
}  # fmt: skip
"""The names that pip may be given: each is its makers' own on PyPI."""

COMMAND = re.compile(
    r"\b(?:pip3?|pipx|uv|uv tool|poetry|conda) (?:install|add|download) ([^\n`#;&)]*)"
)
OURS = r"(?:core[-_](?:plugin|model|gpu)[-_]|core\[|vllm\[)"
PROSE = re.compile(
    rf"(?i)\b(?:(?:re)?install|upgrade)\s+(?:the\s+)?(?:(?:distribution|package)\s+)?[`'\"]*{OURS}"
    r"|\bcore\[[\w,]+\]|\binstall core's \w+ extra"
)
PLACE = re.compile(r"\.|.*[/{$]|[A-Z_]+$|.*\.whl$")
"""A path or a URL, or a variable that stands for one."""
FILES = ["*.md", "docs/**/*.md", "core/**/*.py", "core/**/*.in", "plugins/*/*.md",
         "plugins/*/src/**/*.py", "compat/*/*.md", "compat/*/src/**/*.py"]  # fmt: skip


def unsafe_advice(text):
    text = re.sub(r'"\n\s*f?"', "", text)  # A message may be written over several lines.
    found = PROSE.findall(text)
    for arguments in COMMAND.findall(text):
        for word in re.split(r'\\n|",?$|" \+', arguments)[0].split():
            word = word.strip("'\",")
            name = re.split(r"[\[<>=]", word)[0].lower()
            is_safe = not word or word.startswith("-") or PLACE.match(word) or name in PUBLISHED
            if (re.match(OURS, word) and "/" not in word) or not is_safe:
                found.append(word)
    return found


def test_no_message_or_page_gives_unsafe_advice():
    paths = [path for pattern in FILES for path in ROOT.glob(pattern)]
    assert len(paths) > 300
    assert not {path: found for path in paths if (found := unsafe_advice(path.read_text()))}


@pytest.mark.parametrize(
    "text",
    [
        "pip install core",
        "run `pip install -U 'core>=0.3'`",
        'pip install "core[images]"',
        "python -m pip install . core-plugin-cpu",
        "uv pip install vllm",
        'f"run: pip install "\n    f"core-plugin-{device}"',
        'f"Install the distribution core-plugin-{device} (core\'s own"',
        "It needs core[otel].",
        "install core's otel extra",
        "pip install acme-model",
    ],
)
def test_the_scan_can_fail(text):
    assert unsafe_advice(text)
