"""The few of vLLM's public helpers that have nothing to do with an engine."""

import gc
import logging
import socket
import uuid
from collections.abc import Sequence
from typing import Any

from core import TextPrompt, TokensPrompt

PromptType = str | TextPrompt | TokensPrompt | list[int]

# core takes each of these options as a dict.
AttentionConfig = CompilationConfig = StructuredOutputsConfig = dict

init_logger = logging.getLogger


def resolve_chat_template(
    tokenizer: Any, chat_template: str | None, tools: Any, *, model_config: Any
) -> str | None:
    """The text of the template that a chat would use, or None if there is none."""
    if chat_template is None and not tokenizer.chat_template:
        return None
    return str(tokenizer.get_chat_template(chat_template, tools=tools))


def destroy_model_parallel() -> None:
    """core keeps no global process groups: each `LLM` stops its own ranks when it is dropped."""


destroy_distributed_environment = destroy_model_parallel


def cleanup_dist_env_and_memory() -> None:
    gc.collect()


def get_open_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


def hf_api() -> Any:
    from huggingface_hub import HfApi

    return HfApi()


def random_uuid() -> str:
    return uuid.uuid4().hex


def print_embeddings(embeds: Sequence[float], prefix: str = "Embeddings") -> None:
    shown = [*map(str, embeds[:4]), *["..."] * (len(embeds) > 4)]
    print(f"{prefix}: [{', '.join(shown)}] (size={len(embeds)})")
