"""These tests run on XLA's CPU device, in the environment that `.ci/xla-stack` makes.

test_users.py and test_conformance.py also run in that of `.ci/xla-old-stack`.
"""

import os
import re
from dataclasses import replace
from importlib.metadata import version

import pytest

from core_plugin_neuron import worker
from core_plugin_neuron.capabilities import capabilities
from core_plugin_neuron.runtime import Xla

# Thousands of tiny graphs are compiled and hardly run, so XLA's CPU backend need not optimise.
QUICK = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if not version("torch-xla").startswith("2.1."):
    QUICK += " --xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false"
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", XLA_FLAGS=QUICK)
# That backend maps each kernel that it keeps, and Linux allows a process 65,530 mappings.
os.environ["XLA_COMPILATION_CACHE_SIZE"] = "256"

REJECTED = {
    "an unsigned integer": r"\bu(16|32|64)\[",
    "float64": r"\bf64\[",
    "float8": r"\bf8e\w+\[",
    "a complex number": r"\bc(64|128)\[",
    "a dynamic shape": r"\[[\d,]*<=",
    "sort": r" sort\(",
    "randomness": r" rng(-bit-generator)?\(",
    "a sine": r" (co)?sine\(",
    "a custom call": r" custom-call\(",
    "a product of integers": r"\bs\d+\[\S* dot\(",
    "a scatter of integers": r"\b(s\d+|pred)\[\S* scatter\(",
}
"""What neuronx-cc refuses, or has been reported to fail on."""


@pytest.fixture(scope="session")
def xla():
    return Xla()


@pytest.fixture(scope="session")
def rejected():
    return lambda hlo: [name for name, pattern in REJECTED.items() if re.search(pattern, hlo)]


@pytest.fixture(scope="session")
def metrics(xla):
    return xla.module.debug.metrics


@pytest.fixture
def two_shapes(monkeypatch):
    """One to prefill and one to decode, for a context of 64."""
    monkeypatch.setenv("CORE_NEURON_BATCH_BUCKETS", "2")
    monkeypatch.setenv("NEURON_CONTEXT_LENGTH_BUCKETS", "64")
    monkeypatch.setenv("NEURON_TOKEN_GEN_BUCKETS", "64")
    unscored = replace(capabilities(), max_scored_rows=1)
    monkeypatch.setattr(worker, "capabilities", lambda description: unscored)


@pytest.fixture(autouse=True)
def graphs(xla, rejected, metrics, monkeypatch):
    """The HLO of each graph of a model that a test compiles. Whatever the test, all of them are
    scanned, and so are the sampler's.
    """
    native, found, stages = xla.module._XLAC, [], []

    def set_aside(owner, name):
        method = getattr(owner, name)

        def wrapped(*arguments):
            known, result = len(found), method(*arguments)
            stages.extend(found[known:])
            del found[known:]
            return result

        monkeypatch.setattr(owner, name, wrapped)

    def record(results, devices, compile_graph=native._xla_warm_up_cache):
        found.append(native._get_xla_tensors_hlo(results))
        compile_graph(results, devices)

    def scan(results, devices, sync=native._xla_sync_multi, **options):
        """An old version compiles attention as it launches it."""
        if options.get("wait") is False and (key := native._get_graph_hash(results)) not in scanned:
            scanned.add(key)
            stages.append(native._get_xla_tensors_hlo(results))
        sync(results, devices, **options)

    scanned = set()
    monkeypatch.setattr(native, "_xla_warm_up_cache", record)
    monkeypatch.setattr(native, "_xla_sync_multi", scan)
    set_aside(worker.NeuronWorker, "start")
    set_aside(worker.NeuronWorker, "capture_stage")
    metrics.clear_counters()
    yield found
    assert not {name for hlo in found + stages for name in rejected(hlo)}
    on_host = [name for name in metrics.counter_names() if name.startswith("aten::")]
    assert not on_host, "These ops left the device for the host"
