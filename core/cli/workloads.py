"""The four workloads by which speed is judged."""

from __future__ import annotations

import random
from typing import NamedTuple


class Workload(NamedTuple):
    requests: int
    prompt_tokens: int
    output_tokens: int

    def prompts(self, vocab_size: int, rng: random.Random) -> list[list[int]]:
        """Fresh random ids, so that no prefix is ever reused."""
        ids = range(min(100, vocab_size // 2), vocab_size)
        return [rng.choices(ids, k=self.prompt_tokens) for _ in range(self.requests)]


WORKLOADS = {
    "decode": Workload(1, 32, 128),
    "prefill": Workload(1, 1024, 1),
    "batch": Workload(32, 128, 64),
    "long": Workload(1, 4096, 64),
}
