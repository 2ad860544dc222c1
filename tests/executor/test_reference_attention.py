import numpy as np

from core.plugin import Attention, Node, Parts, PhiloxGenerator, Rank, Settings
from core.reference import TorchAttention, TorchWorker, attention
from core.testing import Chunk, Harness, table


def test_splitting_groups_to_save_memory_changes_no_result(monkeypatch):
    rng = np.random.default_rng(0)
    x = table(rng.normal(size=(50, 16)))
    parts = Parts(
        rank=Rank(), attention=TorchAttention(), generator=PhiloxGenerator(), communicator=None
    )
    harness = Harness(TorchWorker(parts), Node(Attention(2, 2, 8, 0.4), (x, x, x), 16, False))
    chunks = [Chunk(range(37), [1, 2, 3]), *(Chunk([t, t + 9], [t]) for t in range(4, 11))]
    whole, groups = harness.values(chunks), len(parts.attention.prepare(harness.plan(chunks).batch))

    monkeypatch.setattr(attention, "MAX_PAIRS", 250)
    monkeypatch.setattr(attention, "MAX_GATHERED", 48)
    assert len(parts.attention.prepare(harness.plan(chunks).batch)) > 2 * groups
    np.testing.assert_allclose(harness.values(chunks), whole, atol=1e-6)


def test_llama_3s_whole_context_needs_only_a_few_gigabytes_of_scratch():
    settings = Settings(
        dtype="bfloat16",
        block_size=16,
        max_model_len=131072,
        max_num_seqs=128,
        max_num_batched_tokens=2048,
        max_scored_rows=256,
    )
    assert TorchAttention().working_bytes(Attention(32, 8, 128, 0.1), settings) < 4 << 30
