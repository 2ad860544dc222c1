"""Every kernel compiles for real GPUs, fits them without spilling, and is right as compiled."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import core_gpu_kernels

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
# sm_80 has 163 KiB, but its settings also serve sm_86 and sm_89.
SHARED_KIB = {"sm_80": 99, "sm_90": 227, "gfx942": 64}


def launched_kernels():
    """The Triton functions that are subscripted with a grid."""
    sources = Path(core_gpu_kernels.__file__).parent.glob("kernels/*.py")
    return {
        node.func.value.id
        for source in sources
        for node in ast.walk(ast.parse(source.read_text()))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript)
    }


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs a process in which Triton compiles. They share its cache, which may be the user's."""
    cache = {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}

    def python(*arguments):
        env = cache | os.environ | {"TRITON_INTERPRET": "0"}
        command = [sys.executable, *arguments]
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-20_000:] + result.stderr
        return result.stdout

    return python


@pytest.mark.parametrize("target", SHARED_KIB)
def test_every_kernel_fits(target, python):
    binaries = list(map(json.loads, python(HERE / "ahead_of_time.py", target).splitlines()))
    assert {binary["kernel"] for binary in binaries} == launched_kernels()
    assert [binary for binary in binaries if binary["spills"]] == []
    assert [binary for binary in binaries if binary["shared"] > SHARED_KIB[target] * 1024] == []
    products = [binary for binary in binaries if binary["half_dot"]]
    assert {"_attend", "_linear", "_experts_up", "_experts_down"} <= {
        binary["kernel"] for binary in products
    }
    assert [binary for binary in products if not binary["matrix_units"]] == []


def test_every_kernel_is_right_as_sm_90_code(python):
    options = "--compiled", "-m", "compiled", "-rpf", "--tb=short", "-p", "no:cacheprovider"
    report = python("-m", "pytest", *options, HERE, HERE.with_name("compiled"))
    ran = re.search("ran as compiled code: (.*)", report)[1].split()
    assert launched_kernels() - set(ran) == set(), "mark a case of each as `compiled`"
    listed = (HERE / "compiled_cases.txt").read_text().splitlines()
    assert [case for case in listed if case not in report] == []
