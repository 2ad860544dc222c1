"""/tokenize and /detokenize."""

from __future__ import annotations

from typing import Any

from core.engine.resolved_params import check_token_ids
from core.entrypoints.openai.chat import chat_input
from core.entrypoints.openai.protocol import Conversation, Detokenize, Tokenize
from core.entrypoints.serving.errors import ApiError
from core.entrypoints.serving.response import Json
from core.entrypoints.serving.served_model import ServedModel

MAX_DETOKENIZED = 1 << 20
"""The limit on tokens is max_model_len if that is more."""


def tokenize(model: ServedModel, value: Any) -> Json:
    body = model.read(Tokenize, value)
    if body.prompt is None:
        own = Conversation.read({name: value[name] for name in value.keys() & Conversation.names()})
        tokens = model.encode_chat(chat_input(own, model), own.add_special_tokens)
    elif value.get("messages"):
        raise ApiError(400, "Give prompt or messages, not both", "messages")
    else:
        tokens = model.encode(body.prompt, body.add_special_tokens)
    spell = model.processor.tokenizer.hf_tokenizer.convert_ids_to_tokens
    return {
        "count": len(tokens),
        "max_model_len": model.processor.max_model_len,
        "tokens": tokens,
        "token_strs": spell(tokens) if body.return_token_strs else None,
    }


def detokenize(model: ServedModel, value: Any) -> Json:
    tokens, processor = model.read(Detokenize, value).tokens, model.processor
    if len(tokens) > (limit := max(MAX_DETOKENIZED, processor.max_model_len)):
        raise ApiError(400, f"There are more than the limit of {limit:,} tokens; split them")
    check_token_ids(tokens, processor.model.vocab_size, "tokens")
    return {"prompt": processor.tokenizer.decode(tokens)}
