"""Updates, sleep, a tower and a draft model reach the ranks as they do a single worker."""

import pickle

import numpy as np
import pytest

from core.config import EngineConfig
from core.executor.distributed import shards
from core.executor.quantization import prepare_weights
from core.plugin import Capabilities
from tests.executor.hosting import (
    assert_as_equations,
    changed,
    decoder,
    logits,
    moved,
    start,
)
from tests.parallel.hosting import check_hosting

pytestmark = pytest.mark.usefixtures("installed")
GRAPH = decoder()


def test_on_four_ranks(monkeypatch):
    monkeypatch.setattr(shards, "ELEMENTS_AT_ONCE", 5000)
    check_hosting(device="cpu", tensor_parallel_size=2, pipeline_parallel_size=2)


def test_ranks_without_the_method_are_started_again():
    runner = start(GRAPH, device="quick", tensor_parallel_size=2)
    changes = moved(GRAPH.weights)
    assert not (runner.updates_in_place or runner.replace_weights(changes))
    assert_as_equations(logits(runner), changed(GRAPH, changes))
    runner.close()


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_each_rank_is_sent_only_its_part_cut_as_the_old_weight_was(quantization):
    def prepared(graph):
        config = EngineConfig(model="graph", quantization=quantization)
        return prepare_weights(graph, Capabilities(encodings=frozenset({"int"})), config)

    old, new = prepared(GRAPH), prepared(changed(GRAPH, moved(GRAPH.weights)))
    (parts,) = shards.Shards(old, 2, 2).divide(dict(zip(old.weights, new.weights, strict=True)))
    for part, graph in zip(parts, shards.Shards(new, 2, 2).graphs, strict=True):
        data = pickle.dumps(part)
        assert len(data) < 1.2 * 4 * sum(weight.size for weight in graph.weights)
        for index, weight in enumerate(graph.weights):
            np.testing.assert_array_equal(pickle.loads(data)[index].read(), weight.read())
