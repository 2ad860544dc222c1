import gc
import logging.handlers
import os
import re
import signal
import sys
from pathlib import Path

import pytest

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
# Tests run side by side, where a thread of torch's that spins takes another test's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # So does one of numpy's.
# A shell makes its background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

gc.set_threshold(1_000_000)  # Until the tests are imported.
STARTUP = str(Path(__file__).parent / "tests/startup")
sys.path.append(STARTUP)  # A rank gets its parent's path.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))

LONGEST = (
    "gpu-kernels/tests/test_conformance",
    "test_ray",
    "test_lm_eval",
    "test_soak",
    "plugins/",
)


THREADED = (
    *("plugins/cpu/", "tests/api/test_forks", "tests/api/test_host", "tests/manual/test_commands"),
    *("tests/parallel/", "tests/server/test_soak", "tests/test_install"),
)
"""These keep the CPU plugin's default threads."""


COLLECTED = (
    "tests/api/",
    "tests/server/test_soak",
    "tests/server/test_stress",
    "tests/test_install",
)
"""These watch how processes grow and end, so those that they start collect garbage as usual."""


COSTLY = (
    *("scale/aligned", "scale/batch_invariant", "scale/experts", "scale/grouped_context"),
    *("scale/heads[paged", "scale/inner[mixtures", "scale/layers", "scale/sequences[paged"),
    *("scale/steps", "scale/tokens", "scale/width[mixtures", "memory/measured", "memory/steps"),
    *("quantized/large_matrices", "encoder/many_texts"),
)
"""The conformance checks that take a stand-in for an accelerator minutes in all."""


def pytest_addoption(parser):
    help = "give the stand-ins for accelerators their costliest conformance checks too"
    parser.addoption("--every-check", action="store_true", help=help)


@pytest.fixture
def costly(request):
    """What a stand-in that runs `core conformance` is spared."""
    return () if request.config.getoption("--every-check") else COSTLY


@pytest.fixture
def warnings():
    """Gives what core has warned of. `caplog` would also switch on dynamo's slow debug log."""
    log, handler = logging.getLogger("core"), logging.handlers.BufferingHandler(1000)
    handler.setLevel(logging.WARNING)
    log.addHandler(handler)
    yield lambda: [record.getMessage() for record in handler.buffer]
    log.removeHandler(handler)


def is_spared(item):
    """Of the other large checks, a stand-in gets only those in its device's usual dtype."""
    large = "scale/|layers/|capabilities/batch_invariant_kernels"
    in_another_dtype = re.search(rf"\[({large}).*\b(float32|float16)\]\]$", item.name)
    is_costly = in_another_dtype or any(text in item.name for text in COSTLY)
    return is_costly and item.get_closest_marker("stand_in")


def pytest_collection_modifyitems(config, items):
    """Files that take minutes start first, so that no core is idle at the end."""
    if not config.getoption("--every-check"):
        items[:] = [item for item in items if not is_spared(item)]

    def rank(item):
        path = item.nodeid.partition("::")[0]
        return next((i for i, part in enumerate(LONGEST) if part in path), len(LONGEST))

    items.sort(key=rank)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection walks all of torch and transformers.
    gc.set_threshold(50_000)  # Each test ends with a collection anyway.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Between a model's steps the CPU plugin's other threads spin, on another test's core."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.nodeid.startswith(THREADED):
            patch.setenv("CORE_CPU_THREADS", os.environ.get("CORE_CPU_THREADS", "1"))
        if item.nodeid.startswith(COLLECTED):
            patch.setenv("TEST_USUAL_COLLECTOR", "1")
        return (yield)


def pytest_runtest_logfinish():
    """Tests import more of torch and transformers, so freeze whatever outlives each one too."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports its frozen objects as leaks, at exit.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or fills the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CORE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A skip is a failure, but for a conformance check of something that a backend lacks."""
    report = yield
    if report.skipped and "conformance" not in item.name:
        report.outcome = "failed"
    return report
