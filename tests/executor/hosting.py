"""A small decoder and a tower, and runners of them, for the tests of what a runner hosts."""

from dataclasses import replace

import numpy as np

from core.config import EngineConfig
from core.executor.factory import open_worker
from core.executor.model_runner import ModelRunner
from core.executor.tower import Tower
from core.graph import functions as f
from core.graph import ops
from core.graph.rewrites import with_weights
from core.plugin import Batch, Graph, Weight
from core.plugin.step import greedy_plan
from core.testing.conformance import maths
from core.testing.conformance.graphs import TOKENS, Graphs

WIDTH, PROMPT = 64, [5, 9, 2, 40, 7]
LIMITS = {"dtype": "float32", "max_num_seqs": 1, "max_num_batched_tokens": 16, "block_size": 16}
PIXELS = Graphs().values(600, 24)


def decoder(seed=0):
    """Each of its two layers reads the named input, so every stage of a pipeline does."""
    graphs = Graphs(seed)
    tied = graphs.weight(TOKENS, WIDTH)
    x, extra = f.embed_tokens(tied), f.named_input("extra", WIDTH)
    for _ in range(2):
        x = x + graphs.self_attention(graphs.rms_norm(x), 16)
        x = x + graphs.linear(f.activate(graphs.linear(x + extra, 96), "silu"), WIDTH, bias=True)
    return Graph.ending_at(f.linear(f.pick(x), tied))


def tower(max_rows=64):
    graphs = Graphs(1)
    x = graphs.linear(f.named_input("pixels", 24), 32)
    x = x + f.attention(x, x, x, ops.EncoderAttention(2, 2, 16, 0.25))
    return Tower(Graph.ending_at(graphs.linear(f.pick(x), WIDTH)), max_rows)


def start(graph, new_worker=None, draft=None, tower=None, **options):
    config = EngineConfig(model="graph", num_gpu_blocks_override=4, **LIMITS | options)
    worker = new_worker() if new_worker else open_worker(config)[1]
    return ModelRunner(worker, graph, config, 16, draft=draft, tower=tower, new_worker=new_worker)


def plan_of(tokens=PROMPT, cached=0, **inputs):
    arrays = tokens, [0, len(tokens)], [cached], [[1]]
    batch = Batch(*(np.array(each, np.int32) for each in arrays), 16)
    plan = greedy_plan(batch, np.array([len(tokens) - 1], np.int32))
    return replace(plan, return_logits=True, inputs=inputs or None)


def logits(runner, *arguments, **inputs):
    return runner.run(plan_of(*arguments, **inputs)).logits


def assert_as_equations(found, graph, tokens=PROMPT, rows=slice(-1, None), **inputs):
    expected = maths.evaluate(graph, tokens, named=inputs)[rows]
    assert found.shape == expected.shape and maths.errors(found, expected).max() < 1e-4


def assert_encodes(runner, graph, length=40):
    rows, pixels = np.arange(0, length, 3, np.int32), PIXELS[:length]
    found = runner.encode({"pixels": pixels}, np.array([0, length], np.int32), rows)
    assert_as_equations(found, graph, [0] * length, rows, pixels=pixels)


def changed(graph, changes):
    return with_weights(graph, lambda weight: changes.get(weight, weight))


def moved(weights, seed=0):
    """Other values for each weight, as a step of training gives."""
    rng = np.random.default_rng(seed)
    values = {old: old.read_float32() * rng.uniform(0.5, 1.5, old.shape) for old in weights}
    return {old: Weight.holding("new", new.astype(np.float32)) for old, new in values.items()}
