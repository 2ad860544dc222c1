"""Core knows no device, and plugins know only the public API."""

import ast
import importlib
import re

import pytest

from tests.support import ROOT

VENDORS = re.compile(
    r"(?<![a-z])(cuda|cudnn|nvidia|nccl|nvml|rocm|hip|rccl|amd|xpu|xccl|intel|ipex|hpu|hccl|habana"
    r"|gaudi|neuronx?|inferentia|trainium|tpu|torch_xla|mps|mkldnn|triton|flashinfer)(?![a-z])",
    re.IGNORECASE,
)
FOR_PLUGINS = {"core.models", "core.numpy_reference", "core.plugin", "core.reference"}
FOR_THEIR_TESTS = {*FOR_PLUGINS, "core", "core.testing", "core.testing.simulated"}


def imports(source):
    """(module, name or None) for each import, those by `import_module("...")` too."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                yield from ((alias.name, None) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=0):
                yield from ((module, alias.name) for alias in names)
            case ast.Call(func=function, args=[ast.Constant(value=str(module)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield module, None


def faults_in_core(source):
    found = VENDORS.findall(source)
    found += [module for module, _ in imports(source) if module.startswith("core_plugin")]
    calls = [ast.unparse(n.func) for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Call)]
    return found + [call for call in calls if call in ("torch.Generator", "torch.manual_seed")]


def faults_in_plugin(source, allowed=FOR_PLUGINS):
    return [
        (module, name)
        for module, name in imports(source)
        if module.partition(".")[0] == "core"
        and (module not in allowed or name not in [None, *importlib.import_module(module).__all__])
    ]


def test_core_names_no_vendor_imports_no_plugin_and_makes_no_generator():
    faults = {path: faults_in_core(path.read_text()) for path in (ROOT / "core").rglob("*.py")}
    assert len(faults) > 50
    assert not {path: found for path, found in faults.items() if found}


def test_plugins_import_only_the_public_api():
    faults = {
        path: faults_in_plugin(path.read_text(), allowed)
        for pattern, allowed in [
            ("plugins/*/src/**/*.py", FOR_PLUGINS),
            ("core/cli/template/*/src/**/*.py.in", FOR_PLUGINS),
            ("plugins/*/tests/**/*.py", FOR_THEIR_TESTS),
        ]
        for path in ROOT.glob(pattern)
        if path.name != "__init__.py.in"  # Not Python until it is filled in.
    }
    assert len(faults) > 10
    assert not {path: found for path, found in faults.items() if found}


@pytest.mark.parametrize(
    "source",
    [
        "torch.cuda.synchronize()",
        "import habana_frameworks.torch",
        "if device == 'xpu': pass",
        "from core_plugin_cpu import native",
        "importlib.import_module('core_plugin_cpu')",
        "torch.Generator(device)",
    ],
)
def test_the_check_of_core_can_fail(source):
    assert faults_in_core(source)


@pytest.mark.parametrize(
    "source",
    [
        "import core.engine.scheduler",
        "from core import engine",
        "from core.plugin import step",
        "from core.plugin.step import DRAW",
        "from core.testing import Harness",
    ],
)
def test_the_check_of_plugins_can_fail(source):
    assert faults_in_plugin(source)
