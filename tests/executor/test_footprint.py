"""The torch worker reserves the memory that warm-up will really use."""

import itertools

import numpy as np
import pytest
import torch

from core.config import EngineConfig
from core.executor.model_runner import ModelRunner
from core.graph.functions import attention
from core.plugin import Attention, Buckets, Capabilities, Graph
from core.reference import TorchWorker
from core.testing import table
from tests.executor.parts import default_parts


@pytest.mark.parametrize(
    "buckets",
    [
        Buckets(decode_sequences=(64,), prefill_tokens=(2,)),
        Buckets(prefill_tokens=(256,), prefill_context=(2048,)),
    ],
    ids=["many sequences", "a bucket beyond the limits"],
)
def test_the_footprint_covers_the_largest_bucket(buckets):
    x = table(np.zeros((4, 128)))
    graph = Graph.ending_at(attention(x, x, x, Attention(4, 4, 32, 1.0)))
    config = EngineConfig(model="graph", max_num_batched_tokens=2, num_gpu_blocks_override=8)
    worker = TorchWorker(default_parts(), Capabilities(buckets=buckets))
    with torch.profiler.profile(profile_memory=True) as profile:
        runner = ModelRunner(worker, graph, config, context=128)

    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    peak = max(itertools.accumulate(event.nbytes() for event in events))
    assert peak <= runner.footprint.fixed <= 2 * peak
