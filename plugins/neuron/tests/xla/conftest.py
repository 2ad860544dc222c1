"""These tests run on XLA's CPU device, in the environment that `.ci/xla-stack` makes."""

import os
import re
from dataclasses import replace

import pytest

from core_plugin_neuron import worker
from core_plugin_neuron.capabilities import capabilities
from core_plugin_neuron.runtime import Xla

# Thousands of tiny graphs are compiled and hardly run, so XLA's CPU backend need not optimise.
QUICK = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1 --xla_cpu_use_fusion_emitters=false"
)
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
    compile_graph, capture_stage = native._xla_warm_up_cache, worker.NeuronWorker.capture_stage

    def set_aside(*arguments):
        known, captured = len(found), capture_stage(*arguments)
        stages.extend(found[known:])
        del found[known:]
        return captured

    def record(results, devices):
        found.append(native._get_xla_tensors_hlo(results))
        compile_graph(results, devices)

    monkeypatch.setattr(native, "_xla_warm_up_cache", record)
    monkeypatch.setattr(worker.NeuronWorker, "capture_stage", set_aside)
    metrics.clear_counters()
    yield found
    assert not {name for hlo in found + stages for name in rejected(hlo)}
    assert not metrics.executed_fallback_ops(), "These ops left the device for the host"
