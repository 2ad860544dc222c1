from dataclasses import replace

import pytest

from core.plugin import host_memory
from core.testing import conformance_tests
from core_plugin_neuron import base

pytestmark = pytest.mark.stand_in

test_conformance = conformance_tests("neuron", max_context=8192)


@pytest.fixture(autouse=True)
def cheaply(monkeypatch):
    """Each check compiles every shape, and XLA's CPU backend widens a whole bfloat16 cache to write
    to it. So there are few shapes and a small cache; the other tests run the defaults.
    """
    monkeypatch.setattr(base, "host_memory", lambda: replace(host_memory(), cache_limit=1 << 20))
    monkeypatch.setenv("CORE_NEURON_BATCH_BUCKETS", "8,32")
