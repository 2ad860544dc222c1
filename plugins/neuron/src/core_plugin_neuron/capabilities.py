"""What the plugin offers. Each shape costs a run of the compiler, so the buckets are few."""

from __future__ import annotations

import os
import re

from core.plugin import OPS, Buckets, Capabilities

PREFILL = "NEURON_CONTEXT_LENGTH_BUCKETS"
DECODE = "NEURON_TOKEN_GEN_BUCKETS"
BATCH = "CORE_NEURON_BATCH_BUCKETS"

CHUNKS = (128, 192, 256, 512, 1024, 2048)
CONTEXTS = (256, 1024, 2048, 4096, 8192, 16384, 32768, 65536, 131072)
# Decoding is bound by reading the weights, so padding costs little time below these sizes.
SEQUENCES = (1, *(2**power for power in range(3, 13)))
TOTALS = tuple(2**power for power in range(11, 19))
"""The sums of a step's contexts. The last bounds attention's scratch memory."""
DEFAULT_CHUNK = 512
DEFAULT_CONTEXT = 8192


def capabilities(description: str = "AWS Neuron") -> Capabilities:
    """Reads the variables at each call, since scripts set them after their imports."""
    prefill, decode = _sizes(PREFILL), _sizes(DECODE)
    chunks, longest = _chunks(prefill)
    contexts, reach = decode or CONTEXTS, max(prefill, default=0)
    return Capabilities(
        description=description,
        device="xla",
        dtypes=("bfloat16", "float32"),
        # That op has shapes that depend on values, and unequal splits, which XLA gets wrong.
        ops=OPS - {"transformers"},
        captures_caches=True,
        window_tables=True,
        block_sizes=(16, 32, 64, 128),
        default_block_size=32,
        default_max_num_seqs=32,
        default_max_num_batched_tokens=longest,
        max_scored_rows=min(chunks[0], CHUNKS[0]),  # So only one chunk needs a scoring variant.
        min_microbatch_tokens=chunks[0],
        mixed_batches=False,
        live_weights=True,
        buckets=Buckets(
            default_max_model_len=None if decode else reach or DEFAULT_CONTEXT,
            prefill_tokens=chunks,
            # Up to the longest decode context, since a preempted sequence is prefilled again.
            prefill_context=prefill + tuple(n for n in contexts if n > reach),
            decode_sequences=_sizes(BATCH) or SEQUENCES,
            decode_context=decode or TOTALS,
            summed_context=not decode,  # The variable gives the context of each sequence.
        ),
    )


def _chunks(prefill: tuple[int, ...]) -> tuple[tuple[int, ...], int]:
    """The buckets for the tokens of a step, and the longest that is used by default.

    Attention's scratch memory grows with the chunk times the context, so long prompts are cut.
    """
    if not prefill:
        return CHUNKS, DEFAULT_CHUNK
    if prefill[-1] <= CHUNKS[-1]:
        return prefill, prefill[-1]
    longest = max(n for n in (*prefill, DEFAULT_CHUNK) if n <= CHUNKS[-1])
    return tuple(sorted({*prefill, longest})), longest


def _sizes(variable: str) -> tuple[int, ...]:
    given = os.environ.get(variable, "")
    words = given.replace(",", " ").split()
    if not all(re.fullmatch(r"0*[1-9][0-9]*", word) for word in words):
        raise ValueError(
            f'{variable} is {given!r}; it must be positive integers, such as "128,512,1024"'
        )
    return tuple(sorted(set(map(int, words))))
