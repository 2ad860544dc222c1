"""What a worker can do, and what core then asks of it. All of it is plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from core.plugin.step import Shape
from core.weights.dtypes import DType
from core.weights.quantized import EncodingKind

Quantization = Literal["int8", "int4"]

OPS = frozenset({
    "embed", "linear", "rms_norm", "layer_norm", "rope", "attention", "window_attention",
    "silu", "gelu", "gelu_tanh", "relu", "add", "multiply", "pick",
    "head_rms_norm", "offset_rms_norm", "scaled_rope", "capped_attention",
    "scale", "soft_cap", "experts", "transformers",
    "partial_embed", "all_reduce", "all_gather", "send", "receive",
})  # fmt: skip
"""The ops of the first release. Unlike `core.graph.ops.OPS` it never grows, so no plugin claims an
op that is newer than itself, by default or as `OPS - {...}`.
"""


@dataclass(frozen=True, kw_only=True)
class Buckets:
    """The sizes that a worker with static shapes compiles. An empty tuple means powers of two."""

    default_max_model_len: int | None = None
    """Unless the user sets `max_model_len`, a longer context is cut to this, with a warning."""
    prefill_tokens: tuple[int, ...] = ()
    prefill_context: tuple[int, ...] = ()
    """Context lengths in tokens, including the chunk that is being prefilled."""
    decode_sequences: tuple[int, ...] = ()
    decode_context: tuple[int, ...] = ()
    decode_only: bool = False
    """Pad only the decode steps that fit a bucket. Other steps run unpadded, and may be mixed."""
    summed_context: bool = False
    """`decode_context` is the sum over a step's sequences, for attention over one flat list of
    blocks. Each sequence counts its whole blocks, shared or not. A step that exceeds the largest
    bucket is split into several.
    """


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    description: str = "plain torch"
    """The hardware, kernels and library versions in use, for `core doctor` and for cache keys."""
    device: str = "cpu"
    """The torch device that holds the worker's tensors."""
    dtypes: tuple[DType, ...] = ("float32", "bfloat16")
    """The supported dtypes. The first is used if the checkpoint's own is not among them."""
    quantizations: tuple[Quantization, ...] = ()
    """The precisions to which the worker can quantise weights at load, in a format of its own.
    Core rounds to any other itself, and gives the worker matrices of the kind "int".
    """
    kv_cache_dtypes: tuple[Literal["float16", "int8", "fp8"], ...] = ()
    """The precisions in which the worker can hold the KV cache, besides `Settings.dtype`.
    "fp8" is E4M3, scaled so that nothing saturates. `TorchAttention` can hold it.
    """
    encodings: frozenset[EncodingKind] = frozenset({"gguf"})
    """The kinds of `Encoding` that it knows. A weight of any other kind comes with none."""
    keeps_quantized: bool = False
    """Whether a quantised `Weight` (one with an `encoding`) stays about its size in the file."""
    ops: frozenset[str] = OPS
    """Names of the ops that the worker runs. One that is not in `OPS` must be added by name."""
    runs_references: bool = False
    """Whether it also runs any newer op by its torch reference. `TorchWorker` sets this."""
    declined_ops: frozenset[str] = frozenset()
    """The newer ops whose references the device cannot run. A model that needs one is refused."""
    captures_caches: bool = False
    """Whether `TorchWorker`'s `capture` keeps every write to its `cache_tensors`, not only the
    attention backend's. If not, other ops with a cache run between the captured pieces.
    """
    live_weights: bool = False
    """For a `TorchWorker` with a `capture`, or with its own `load` and `step`: whether these read
    the weights' tensors anew in each step, and so see an update. If not, the first captures every
    shape again after an update, and the second is loaded again.
    """
    window_tables: bool = False
    """For a `TorchWorker` with its own `step`, `inputs`, `prepare` or `attend`: whether it passes
    on `Batch.window_tables`, may call `prepare` once for each table, and masks NaN behind a window.
    If not, windowed layers keep all their blocks.
    """
    head_sizes: tuple[int, ...] | None = None
    """The supported sizes of an attention head. None means any."""
    block_sizes: tuple[int, ...] | None = None
    """The supported sizes of a KV cache block, in tokens. None means any."""
    default_block_size: int = 16
    default_max_num_seqs: int = 128
    default_max_num_batched_tokens: int = 2048
    max_scored_rows: int = 256
    """The most prompt logprobs to compute in a step. Each costs a row of logits."""
    min_microbatch_tokens: int = 64
    """The smallest micro-batch of a pipeline: enough to pay for reading the weights again."""
    mixed_batches: bool = True
    """If False, a step is either a prefill chunk of one sequence, or decodes only."""
    buckets: Buckets | None = None
    """Asks for static shapes: steps are padded to a `Shape`, and no padded step is mixed."""
    batch_invariant: bool | Literal["on_request"] = False
    """Whether a token's logits are bit-identical however it is batched, chunked or cached.
    "on_request" means only when `Settings.batch_invariant` is set.
    """
    overlaps: bool = False
    """Whether a step may begin before the previous one is collected. See `Batch.tokens`."""
    prompt_lookup: bool = False
    """Whether n-gram speculative decoding is on by default, since a few more rows cost a step
    little. It takes effect only where steps are batch-invariant and mixed, and do not overlap.
    """


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The user's options, resolved against the `Capabilities`. No step exceeds these limits."""

    dtype: DType
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_scored_rows: int
    quantization: Quantization | None = None
    kv_cache_dtype: Literal["auto", "float16", "int8", "fp8"] = "auto"
    enforce_eager: bool = False
    batch_invariant: bool = False
    shapes: tuple[Shape, ...] = ()
    """Every shape that a step is padded to, smallest first; empty without `Buckets`."""
    logits_only: bool = False
    """Whether steps run only for their logits and named outputs, as a pooling model's do. Their
    draws are then greedy, with no rules, logprobs or placeholders, and nothing else need be warmed.
    """


@dataclass(frozen=True, kw_only=True)
class Memory:
    """A device's memory, in bytes."""

    total: int
    free: int
    shared: bool = False
    """Whether other programs need it too. If so, by default the KV cache takes only a few GiB."""
    cache_limit: int | None = None
    """An upper limit on the KV cache, unless the user gives its size in bytes or blocks."""


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """What a loaded model costs, in bytes."""

    fixed: int
    """Weights, and the working memory of the largest step."""
    per_block: int
    """One block of the KV cache, over all layers."""
    windows: Mapping[int, int] = field(default_factory=dict)
    """By window, the part of `per_block` that belongs to the layers with that window."""


@dataclass(frozen=True, kw_only=True)
class GroupSizes:
    """The pools beside the full layers', each counting its spare block or slot."""

    windows: Mapping[int, int] = field(default_factory=dict)
    """By window, the number of blocks. The layers of any other window use the full layers' ids."""
    state_slots: int = 0
