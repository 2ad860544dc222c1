"""The request fields that core does not implement. One that would change the answer is refused.

They are those of OpenAI, vLLM, llama.cpp, and other engines whose clients are pointed at core.
"""

from __future__ import annotations

import difflib
import functools
import logging
import re
import reprlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from core.entrypoints.openai.errors import ApiError
from core.errors import suggestion

log = logging.getLogger(__name__)

CHAT = "/v1/chat/completions"
MAX_UNKNOWN = 256
"""The most unknown fields in one object of a request, and the most names ever logged."""
FIELD_NAME = re.compile(r"[A-Za-z_][A-Za-z_.-]{0,40}\d{0,2}")
"""Any other key may be a prompt or a secret that a client misplaced, and is not logged."""
SETTING_LIKE = re.compile(r"^(?:guided_|stop_|top_|m(?:ax|in)_.*token)|_penalty$")
"""Matches names that can only be sampling settings, even if they resemble no known field."""


class Unsupported(NamedTuple):
    neutral: tuple[Any, ...]
    """Values that leave the feature off, and so are accepted, as are "", [] and {}."""
    remedy: str


def each(names: str, *neutral: Any, use: str = "") -> dict[str, Unsupported]:
    remedy = f"use {use}" if use else "leave it out"
    return dict.fromkeys(names.split(), Unsupported(neutral, remedy))


# fmt: off
IN_GENERATION: dict[str, Unsupported] = {
    # OpenAI
    **each("audio moderation suffix web_search_options"),
    **each("modalities", ["text"]),
    **each("verbosity", "medium"),
    **each("functions", use="tools"),
    **each("function_call", "none", use="tool_choice"),
    **each("max_output_tokens", use="max_tokens"),
    **each("input instructions system system_prompt", use="messages, or prompt"),
    **each("conversation previous_response_id", use="messages, with the whole conversation"),
    **each("text", use="response_format"),
    # vLLM
    **each("ec_transfer_params kv_transfer_params logits_processors logprob_token_ids"),
    **each("prompt_logprob_token_ids"),
    **each("multi_modal_data prompt_embeds repetition_detection structural_tag vllm_xargs"),
    **each("lora lora_path lora_request adapter_id images image_data"),
    **each("early_stopping return_prompt_text return_weight_versions", False),
    **each("use_beam_search watermarking watermark", False),
    **each("detokenize", True),
    **each("output_kind", use="stream"),
    **each("priority", 0),
    **each("length_penalty num_beams", 1),
    **each("thinking_token_budget thinking_budget_tokens reasoning_budget_tokens", -1),
    **each("reasoning_budget thinking_budget", -1),
    **each("prompt_token_ids", use="prompt"),
    **each("extra_body options parameters sampling_params generation_config",
            use="its fields at the top of the body"),
    **each("guided_decoding guided_decoding_backend guided_grammar guided_json_object "
            "guided_regex guided_whitespace_pattern", use="structured_outputs"),
    # llama.cpp
    **each("ebnf grammar", use='"structured_outputs": {"grammar": ...}'),
    **each("regex", use='"structured_outputs": {"regex": ...}'),
    **each("format json_schema response_schema schema", use="response_format"),
    **each("n_predict num_predict", -1, use="max_tokens"),
    **each("n_cmpl num_return_sequences", 1, use="n"),
    **each("n_probs", 0, use="logprobs"),
    **each("repeat_penalty rep_pen", 1, use="repetition_penalty"),
    **each("repeat_last_n", -1),
    **each("return_tokens", False, use="return_token_ids"),
    **each("dry_multiplier dynatemp_range mirostat mirostat_mode n_indent xtc_probability", 0),
    **each("cfg_scale tfs_z typ_p typical_p", 1),
    **each("logit_bias_type", "input_ids"),
    **each("adaptive_target", -1),
    **each("t_max_predict_ms t_max_prompt_ms top_n_sigma", -1, 0),
    **each("grammar_lazy post_sampling_probs raw_prompt reasoning_control", False),
    **each("grammar_triggers input_extra input_prefix input_suffix preserved_tokens"),
    **each("response_fields samplers"),
    **each("reasoning_format", "auto"),
    # transformers, and others
    **each("max_gen_len max_len max_length max_new_tokens max_tokens_to_sample", use="max_tokens"),
    **each("min_length min_new_tokens", 0, use="min_tokens"),
    **each("nvext", use="structured_outputs, or the field of the same name"),
    **each("temp", use="temperature"),
    **each("streaming", False, use="stream"),
    **each("truncate", False, use="truncate_prompt_tokens"),
    **each("random_seed", use="seed"),
    **each("stop_sequences stop_strings stopping_strings stop_regex", use="stop"),
    **each("stop_str stop_words", use="stop"),
    **each("eos_token_id stop_ids", use="stop_token_ids"),
    **each("bad_words_ids suppress_tokens", use="bad_words, or logit_bias"),
    **each("no_repeat_ngram_size top_a", 0),
    **each("enable_thinking reasoning think thinking", use="reasoning_effort"),
}

ONLY_IN_CHAT: dict[str, Unsupported] = {
    **each("messages tools documents chat_template chat_template_kwargs", use=CHAT),
    **each("tool_choice", "none", "auto", use=CHAT),
    **each("reasoning_effort", "none", use=CHAT),
    **each("add_generation_prompt continue_final_message", False, use=CHAT),
    **each("include_reasoning parallel_tool_calls", True, False),
    **each("top_logprobs", 0, use="logprobs, which is a number here"),
}

HARMLESS_IN_GENERATION = frozenset("""
    metadata prediction prompt_cache_key prompt_cache_options prompt_cache_retention
    safety_identifier service_tier store user

    media_io_kwargs mm_payload mm_processor_kwargs return_mm_kwargs return_token_offsets
    routed_experts_prompt_start session_id spaces_between_special_tokens stream_interval

    adaptive_decay backend_sampling cache_prompt dry_allowed_length dry_base dry_penalty_last_n
    dry_sequence_breakers dynatemp_exponent id_slot min_keep mirostat_eta mirostat_tau n_cache_reuse
    n_discard n_keep return_progress sse_ping_interval timings_per_token verbose xtc_threshold
""".split())  # noqa: SIM905
"""Ignored fields: they label a request, tune speed, or adjust a feature that is refused above."""
# fmt: on


def check_unknown(
    given: Mapping[str, Any], own: Collection[str], unsupported: Mapping[str, Unsupported]
) -> None:
    """Refuse or log each field in `given`, none of which is the body's `own` or harmless."""
    if len(given) > MAX_UNKNOWN:
        raise ApiError(400, f"It has more than {MAX_UNKNOWN} unknown fields; leave them out")
    for name, value in given.items():
        if name in unsupported:
            neutral, remedy = unsupported[name]
            if value not in (*neutral, "", [], {}):
                message = f"{name}={reprlib.repr(value)} is not supported; {remedy}"
                raise ApiError(400, message, name)
        elif meant := _near_miss(name[:64], (*own, *unsupported)):
            remedy = f"did you mean {meant!r}?"
            if meant in unsupported:
                remedy = f"nor is {meant} supported, so {unsupported[meant].remedy}"
            raise ApiError(400, f"There is no field {name!r:.100}; {remedy}", name[:100])
        elif value and SETTING_LIKE.search(name[:64]):
            hint = suggestion(name[:64], own)
            raise ApiError(400, f"There is no field {name!r:.100}{hint}; leave it out", name[:100])
        else:
            log_once(name)


@functools.lru_cache(MAX_UNKNOWN)
def _near_miss(name: str, known: tuple[str, ...]) -> str | None:
    def letters(name: str) -> str:
        return re.sub(r"[\W_]", "", name.lower())

    typed, names = letters(name), {letters(each): each for each in reversed(known)}
    swapped = {typed[:i] + typed[i : i + 2][::-1] + typed[i + 2 :] for i in range(len(typed))}
    close = difflib.get_close_matches(typed, names, n=1, cutoff=0.85) or sorted(swapped & {*names})
    return names[close[0]] if close else None


_logged: set[str] = set()


def log_once(name: str) -> None:
    name = name if FIELD_NAME.fullmatch(name) else "with an unusual name"
    if name not in _logged and len(_logged) < MAX_UNKNOWN:
        _logged.add(name)
        log.warning("Ignoring the unknown request field %s", name)
