"""Builds the `Speculator` that `speculative_config` asks for, or that the device has by default."""

from __future__ import annotations

from core.config import EngineConfig, SpeculativeConfig
from core.engine.spec_decode.draft_model import DraftModel
from core.engine.spec_decode.ngram import NgramProposer
from core.engine.spec_decode.speculator import Proposer, Speculator
from core.executor.hosted_model import Draft
from core.executor.lowering import simplify
from core.executor.model_runner import ModelRunner, allows_mixed_batches
from core.loader.model_info import ModelInfo, load_model_info
from core.models.transformers_config import fallback_op
from core.plugin import State, Worker

SHARED_OPTIONS = {"device", "download_dir", "hf_token", "load_format", "trust_remote_code"}


def draft_for(worker: Worker, model: ModelInfo, config: EngineConfig) -> Draft | None:
    """The draft model, if there is any. Refuses speculation that `worker` cannot do."""
    if (speculation := config.speculation) is None:
        return None
    if model.pooling:
        raise ValueError("speculative_config is for generating, and this model pools; leave it out")
    _refuse_recurrent(model, config.model, worker)
    if not allows_mixed_batches(worker.capabilities()):
        raise ValueError(
            f"speculative_config needs steps with several tokens of several sequences, which the "
            f"{config.device} plugin does not run; leave it out"
        )
    if speculation.method == "ngram":
        return None
    draft = _load_draft(speculation, model, config, worker) if speculation.model else model
    return Draft(draft.graph, speculation.quantization or config.quantization)


def _load_draft(
    speculation: SpeculativeConfig, model: ModelInfo, config: EngineConfig, worker: Worker
) -> ModelInfo:
    options = config.model_dump(include=SHARED_OPTIONS)
    options |= speculation.model_dump(include={"model", "revision", "quantization"})
    options["language_model_only"] = True
    draft = load_model_info(EngineConfig(**options, skip_tokenizer_init=True, runner="generate"))
    _refuse_recurrent(draft, options["model"], worker)
    if draft.vocab_size != model.vocab_size:
        raise ValueError(
            f"The draft model has {draft.vocab_size} tokens and the model {model.vocab_size}; "
            "choose one with the same vocabulary"
        )
    if draft.max_model_len < model.max_model_len:
        raise ValueError(
            f"The draft model's context is only {draft.max_model_len} tokens; set "
            f"max_model_len={draft.max_model_len}, or choose another"
        )
    return draft


def _refuse_recurrent(model: ModelInfo, name: str, worker: Worker) -> None:
    caches = simplify(model.graph, worker.capabilities()).caches.items()
    if ops := sorted({node.op.name for node, cache in caches if isinstance(cache, State)}):
        raise ValueError(
            f"speculative_config cannot be used with {name}: its recurrent layers "
            f"({', '.join(ops)}) cannot roll their state back past a rejected token; leave it out"
        )


def _looks_up_by_default(runner: ModelRunner, model: ModelInfo) -> bool:
    """Only where the device wants it, and it can neither change a bit nor take a feature away."""
    capabilities = runner.capabilities
    return (
        capabilities.prompt_lookup
        and (capabilities.batch_invariant is True or runner.settings.batch_invariant)
        and allows_mixed_batches(capabilities)
        and not (runner.overlaps or runner.cache_sizes.states or fallback_op(model.graph))
    )


def make_speculator(
    runner: ModelRunner, model: ModelInfo, config: EngineConfig
) -> Speculator | None:
    speculation = config.speculation
    if config.speculative_config is None and _looks_up_by_default(runner, model):
        speculation = SpeculativeConfig.model_validate({"method": "ngram"})
    if speculation is None:
        return None
    proposer: Proposer
    if speculation.method == "draft_model":
        proposer = DraftModel(runner.begin_draft, runner.settings.block_size, runner.draft_overlaps)
    else:
        overhead = runner.capabilities.min_microbatch_tokens / 2
        shortest, longest = speculation.prompt_lookup_min, speculation.prompt_lookup_max
        proposer = NgramProposer(shortest, longest, overhead)
    return Speculator(proposer, speculation.num_speculative_tokens)
