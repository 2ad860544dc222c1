"""The public surface is pinned in surface.txt. `python -m tests.test_surface` updates that file.

A new line is marked provisional, with the release that first has it, and may still change or go.
It becomes stable when the minor version is next raised. Only a deliberate edit of the file removes
a stable line, with the upgrade step in the changelog.
"""

import argparse
import dataclasses
import enum
import functools
import importlib
import inspect
import re
from unittest import mock

import pydantic
import pytest

from core import __version__, cli, config, plugin, vllm_options
from core.cli import serve
from core.config import SpeculativeConfig
from core.engine.client.messages import Ready
from core.engine.client.metrics import EngineMetrics, ModelMetrics
from core.entrypoints.http.app import create_app
from core.entrypoints.serving.options import ServerOptions
from core.outputs import RequestMetrics
from core.reference import KERNELS
from core.reference.fusion import FUSED, ROPE_ATTEND
from core.reference.projections import PROJECTIONS
from tests.support import ROOT

MODULES = [
    "core",
    "core.sampling_params",
    "core.metrics",
    "core.plugin",
    "core.models",
    "core.reference",
    "core.numpy_reference",
    "core.testing",
    "core.testing.simulated",
]
PINNED = ROOT / "tests/surface.txt"
MARK = "  # provisional in "
RELEASE = ".".join(__version__.split(".")[:2])
VARIABLE = re.compile(r'"((?:CORE|VLLM)_[A-Z_]+|NEURON_[A-Z_]+_BUCKETS)"')
INTERNAL = (
    "core.models.Checkpoint(",
    "core.models.Checkpoint.check_leftovers",
    "core.models.Checkpoint.open",
    "core.models.Model.trace",
    "core.models.Rotary(",
    "core.plugin.Graph.stored_dtype",
    "core.reference.TorchCommunicator.in_order",
    "core.reference.check_attention(rope",
)
"""Prefixes of the lines that only core's own modules use. docs/plugin-api.md names them too."""


def parameters(owner, function):
    """One line per parameter, so that adding an optional one changes no other line."""
    for index, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name not in ("self", "cls") and not each.name.startswith("_"):
            place = f" at {index}" if each.kind == each.POSITIONAL_OR_KEYWORD else ""
            yield f"{owner}({each.name}{'' if each.default is each.empty else '?'}{place})"


def fields(owner, model):
    for name, field in model.model_fields.items():
        yield f"{owner}({name}={'' if field.is_required() else repr(field.default)})"


def has_generated_init(cls):
    return dataclasses.is_dataclass(cls) and cls.__dataclass_params__.init


def members(owner, cls):
    if issubclass(cls, pydantic.BaseModel):
        yield from fields(owner, cls)
    elif issubclass(cls, enum.Enum):
        yield from (f"{owner}.{each.name} = {each.value}" for each in cls)
    elif has_generated_init(cls) or hasattr(cls, "_fields"):
        yield from parameters(owner, cls)
    elif "__init__" in vars(cls) and not getattr(cls, "_is_protocol", False):
        yield from parameters(owner, cls.__init__)
        used = re.findall(r"self\.([a-z]\w*)", inspect.getsource(cls.__init__))
        yield from (f"{owner}.{name}" for name in used)
    parts = [base for base in cls.__mro__[::-1] if base.__module__.startswith("core.entrypoints")]
    for name, value in {k: v for each in (*parts, cls) for k, v in vars(each).items()}.items():
        function = getattr(value, "__func__", value)
        is_member = isinstance(value, property | functools.cached_property) or inspect.isfunction(
            function
        )
        if name.startswith(("_", "model_")) or not is_member:
            continue
        yield f"{owner}.{name}"
        if inspect.isfunction(function):
            yield from parameters(f"{owner}.{name}", function)


def flags(parser):
    """Those that --help lists. The others are second spellings, refused, or without effect."""
    actions = [a for a in parser._actions if a.dest != "help" and a.help != argparse.SUPPRESS]
    names = [name for action in actions for name in action.option_strings or [action.dest]]
    # The flags that mirror LLM's options are pinned as those options.
    mirrored = {name.replace("_", "-") for name in config.EngineConfig.model_fields}
    own = [n for n in names if "_" not in n and re.sub("^--(no-)?", "", n) not in mirrored]
    return [f"$ {parser.prog} {name}".strip() for name in ["", *own]]


def api():
    options = ServerOptions(enable_tokenizer_info_endpoint=True)
    document = create_app(mock.Mock(**{"images.max_body_bytes": 1}), options).openapi()
    for path, methods in document["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)
    for name, schema in document["components"]["schemas"].items():
        if "Validation" not in name:
            yield from (f"JSON {name}.{field}" for field in schema.get("properties", ()))
    metrics = ModelMetrics("model")
    EngineMetrics(metrics, 0, config.EngineConfig(model="model"), Ready("cpu", 1, 1, 1, 1))
    yield from (f"/metrics {family.name}" for family in metrics.registry.collect())
    yield from (f"core serve: {name}={value!r}" for name, value in ServerOptions())


def everything():
    first_names = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, owner = getattr(module, name), f"{module.__name__}.{name}"
            if callable(value) and first_names.setdefault(value, owner) != owner:
                yield f"{owner} is {first_names[value]}"
                continue
            yield owner
            if inspect.isclass(value):
                yield from members(owner, value)
            elif inspect.isfunction(value):
                yield from parameters(owner, value)
            elif isinstance(value, int) and name != "API_VERSION":
                yield f"{owner} = {value}"
    yield from fields("core.LLM", config.EngineConfig)
    yield from fields("core.LLM.speculative_config", SpeculativeConfig)
    yield from members("core.RequestOutput.metrics", RequestMetrics)
    for record in "DRAW", "BIAS":
        for name, (kind, at) in getattr(plugin, record).fields.items():
            yield f"core.plugin.{record}[{name}] is {kind} at {at}"
    yield f"core.plugin.OPS = {' '.join(sorted(plugin.OPS))}"  # One line, since it must not grow.
    yield from (f"core.reference.KERNELS[{name}]" for name in KERNELS)
    yield from (f"fused kernel {name}" for name in [*FUSED, ROPE_ATTEND, *PROJECTIONS])
    yield from api()
    yield from (line for line in flags(cli.top_parser()) if "-" in line)
    for command in cli.COMMANDS:
        yield from flags(cli.parser_of(command))
    for path in [*ROOT.glob("core/**/*.py"), *ROOT.glob("plugins/*/src/**/*.py")]:
        yield from (f"${name}" for name in VARIABLE.findall(path.read_text()))


def surface():
    return {line for line in everything() if not line.startswith(INTERNAL)}


def read_pinned():
    """Each pinned line, with the release in which it is provisional, or "" if it is stable."""
    return dict(line.partition(MARK)[::2] for line in PINNED.read_text().splitlines())


def updated(pinned, present, release):
    """Stable lines stay, even if they are gone. Provisional ones follow the code."""
    stable = {line: "" for line, mark in pinned.items() if not mark}
    marks = {line: release if pinned.get(line, release) == release else "" for line in present}
    return marks | stable


def gone(pinned, present):
    """The stable lines that no longer hold. An argument may gain a default, but not lose one."""
    held = present | {re.sub(r"\?(?=( at \d+)?\)$)", "", line) for line in present}
    return sorted(line for line, mark in pinned.items() if not mark and line not in held)


def test_an_argument_may_gain_a_default_but_not_lose_one():
    pinned = dict.fromkeys(["f(a at 0)", "f(b? at 1)", "f(c)"], "")
    assert gone(pinned, {"f(a? at 0)", "f(b at 1)", "f(c?)"}) == ["f(b? at 1)"]


def test_the_surface_is_what_was_promised():
    pinned, present = read_pinned(), surface()
    assert not gone(pinned, present), "These are stable, and must keep working"
    advice = "Make new names private, or run `python -m tests.test_surface`"
    assert pinned == updated(pinned, present, RELEASE), advice


def test_a_new_name_is_provisional_for_one_release():
    pinned = {"stable": "", "stable, gone": "", "older": "0.1", "newer": "0.2", "gone": "0.1"}
    found = updated(pinned, {"stable", "older", "newer", "new"}, "0.2")
    assert found == {"stable": "", "stable, gone": "", "older": "", "newer": "0.2", "new": "0.2"}


def name_in(line):
    """What the manual must mention. The arguments of other calls are in their docstrings."""
    if line.startswith(("$", "GET ", "POST ", "/metrics ", "fused kernel ")):
        return line.split()[-1].lstrip("$").replace("--no-", "--").partition("/{")[0]
    if line.startswith("JSON "):
        return line.rpartition(".")[2]
    if default := re.match(r"core serve: (\w+)=", line):
        return "--" + default[1].replace("_", "-")
    if option := re.match(r"core\.(?:LLM[.\w]*|SamplingParams)\((\w+)=", line):
        return option[1]
    return re.match(r"core\.[\w.]+", line)[0].rpartition(".")[2]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("JSON Chat.top_logprobs", "top_logprobs"),
        ("/metrics vllm:prompt_tokens", "vllm:prompt_tokens"),
        ("core serve: root_path=''", "--root-path"),
        ("core.AsyncLLMEngine is core.AsyncLLM", "AsyncLLMEngine"),
    ],
)
def test_each_kind_of_line_is_looked_up_by_its_own_name(line, name):
    assert name_in(line) == name


def test_the_manual_names_all_of_it():
    pages = [*ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")]
    manual = " ".join(path.read_text() for path in pages)
    manual += " ".join(f" --{name}" for name in re.findall(r"--no-([\w-]+)", manual))
    # Options without effect are not pinned, but the manual still lists them.
    names = {*map(name_in, surface()), *vllm_options.ENGINE_OPTIONS}
    names |= {"--" + name.replace("_", "-") for name in serve.UNLISTED}
    # Prometheus adds _total to the name of a counter.
    missing = [name for name in names if not re.search(rf"(?<!\w){name}(_total)?\b", manual)]
    assert not missing, f"Document {' '.join(sorted(missing))}"


if __name__ == "__main__":
    pinned, present = read_pinned(), surface()
    assert pinned, "surface.txt is empty; restore it, and run this without redirecting its output"
    lines = sorted(updated(pinned, present, RELEASE).items())
    PINNED.write_text("".join(f"{line}{mark and MARK + mark}\n" for line, mark in lines))
    for line in gone(pinned, present):
        print(f"Stable, but gone: {line}")
