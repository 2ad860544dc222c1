"""core: an LLM inference engine with one small contract for every kind of hardware."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from core.errors import BackendError
from core.outputs import (
    ChatOutput,
    ChatRequestOutput,
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    ToolCall,
)
from core.utils.collector import import_uncollected
from core.version import __version__

if TYPE_CHECKING:
    from core.engine_args import AsyncEngineArgs, EngineArgs
    from core.entrypoints.async_llm import AsyncLLM, AsyncLLMEngine
    from core.entrypoints.beam_search import BeamSearchOutput, BeamSearchSequence
    from core.entrypoints.llm import LLM
    from core.entrypoints.llm_engine import LLMEngine
    from core.entrypoints.tokenizers import get_tokenizer
    from core.lora_request import LoRARequest
    from core.pooling_params import PoolerConfig, PoolingParams
    from core.sampling_params import BeamSearchParams, SamplingParams, TextPrompt, TokensPrompt
    from core.utils.arg_parser import FlexibleArgumentParser

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BackendError",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "ChatOutput",
    "ChatRequestOutput",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "FlexibleArgumentParser",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "PoolerConfig",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "__version__",
    "get_tokenizer",
]

# Imported on first use, so that a plugin or a worker process pays only for what it needs.
_LAZY = {
    "core.engine_args": ("AsyncEngineArgs", "EngineArgs"),
    "core.entrypoints.async_llm": ("AsyncLLM", "AsyncLLMEngine"),
    "core.entrypoints.beam_search": ("BeamSearchOutput", "BeamSearchSequence"),
    "core.entrypoints.llm": ("LLM",),
    "core.entrypoints.llm_engine": ("LLMEngine",),
    "core.entrypoints.tokenizers": ("get_tokenizer",),
    "core.lora_request": ("LoRARequest",),
    "core.pooling_params": ("PoolerConfig", "PoolingParams"),
    "core.sampling_params": ("BeamSearchParams", "SamplingParams", "TextPrompt", "TokensPrompt"),
    "core.utils.arg_parser": ("FlexibleArgumentParser",),
}


def __getattr__(name: str) -> Any:
    for module, names in _LAZY.items():
        if name in names:
            return getattr(import_uncollected(module), name)
    raise AttributeError(f"module 'core' has no attribute {name!r}")
