"""What a Gaudi runs, and the shapes that it compiles."""

from core.plugin import OPS, Buckets, Capabilities

# Each shape costs a compilation, so the smallest bucket is where padding begins to cost time: below
# that, a step is bound by reading the weights.
BUCKETS = Buckets(
    prefill_tokens=(128, 192, 256, 512, 768, 1024, 1536, 2048),
    prefill_context=tuple(2**power for power in range(10, 19)),
    decode_sequences=(1, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256),
    # Attention copies the blocks that it reads, so the largest bucket bounds its scratch memory.
    decode_context=tuple(2**power for power in range(11, 19)),
    summed_context=True,
)


def capabilities(description: str = "Intel Gaudi") -> Capabilities:
    return Capabilities(
        description=description,
        device="hpu",
        dtypes=("bfloat16", "float32"),
        ops=OPS - {"transformers"},  # That op's shapes and control flow are not static.
        captures_caches=True,
        live_weights=True,
        window_tables=True,
        default_block_size=128,
        max_scored_rows=128,  # One bucket of tokens, so scoring adds few shapes.
        mixed_batches=False,
        buckets=BUCKETS,
    )
