"""A whole verification. The device's model, the judge's and the pieces are loaded in turn."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from core.config import NO_SPECULATION, EngineConfig
from core.engine.engine import Engine
from core.engine.fallback import on_plain_torch, worker_for
from core.engine.input_processor import InputProcessor
from core.engine.launch import launch
from core.errors import TooLittleMemory
from core.executor.discovery import first_usable
from core.executor.factory import open_worker
from core.executor.memory import return_to_system
from core.executor.model_runner import ModelRunner
from core.executor.optional_methods import load_graph
from core.executor.quantization import prepare_weights
from core.loader.model_info import ModelInfo, load_model_info
from core.models.transformers_config import fallback_op
from core.plugin import Capabilities, Input, Settings
from core.plugin.step import Floats
from core.testing.conformance.device import Device
from core.testing.conformance.kernels import rejected_kernels
from core.testing.verify.cases import CASES, SHORTEST_CONTEXT, TOP, Answer, Case, Cases
from core.testing.verify.comparison import Comparison, logprobs_of
from core.testing.verify.findings import Finding, Outcome, describe, frames_of
from core.testing.verify.judges import transformers_logits, why_not_transformers
from core.testing.verify.locator import Locator
from core.testing.verify.pieces import Replayer
from core.testing.verify.precision import Precision
from core.testing.verify.reference import Reference, has_torch
from core.testing.verify.trials import Trials

Against = Literal["auto", "transformers", "reference"]

DEFAULT_CONTEXT = 4200
"""A little beyond 4,096, and so beyond 2,048: kernels and tables tend to end at such sizes."""
AUDIT = "each op alone"


class Judge(NamedTuple):
    name: str
    reason: str


@dataclass
class Verification:
    """What is known so far. A model that does not load has only a finding."""

    config: EngineConfig
    model: ModelInfo
    settings: Settings | None = None
    capabilities: Capabilities | None = None
    judge: Judge | None = None
    outcomes: list[Outcome] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @functools.cached_property
    def device(self) -> Device:
        """Not opened before the engine has run, since its ranks may need the device unshared."""
        return Device(self.config.device)

    @property
    def passed(self) -> bool:
        return not self.findings and all(each.outcome != "fail" for each in self.outcomes)


def verify(
    config: EngineConfig,
    context: int | None = None,
    against: Against = "auto",
    selection: Sequence[str] = (),
    announce: Callable[[str], None] = lambda stage: None,
) -> Verification:
    """A model or an option that cannot run raises `ValueError`. A device's fault is a finding."""
    for text in selection:
        if not any(text in name for name in CASES):
            raise ValueError(f"No case has {text!r} in its name; they are {', '.join(CASES)}")
    names = [name for name in CASES if any(text in name for text in selection or [""])]
    done = _prepare(config, context, against)
    if len(names) < len(CASES):
        done.notes.append(f"Only these cases were selected: {', '.join(names)}")
    cases = _run_engine(done, names, context, announce)
    if done.settings is None or done.capabilities is None:
        return done
    if not done.findings and all(case.skipped for case in cases):
        raise ValueError(f"Nothing was verified, since {cases[0].summary}; select another case")
    return_to_system()
    config, settings, capabilities = done.config, done.settings, done.capabilities
    with _quiet(), rejected_kernels():  # The whole model's warnings and rejections are known.
        # Where core quantises, the device is judged on the weights that it was given.
        graph = prepare_weights(done.model.graph, capabilities, config)
        reference = Reference(graph, Precision.of(graph, settings, capabilities, config))
        answers = [answer for case in cases for answer in case.answers]
        expected = _expected(done, reference, answers, against, announce)
        return_to_system()
        announce("measuring what rounding explains")
        comparison = Comparison(answers, expected, reference)
        invariant = capabilities.batch_invariant is True or settings.batch_invariant
        done.outcomes = [comparison.outcome(case, invariant) for case in cases]
        done.findings += [case.finding for case in cases if case.finding]
        _name_ops(done, reference, cases, announce)
    return done


def _prepare(config: EngineConfig, context: int | None, against: Against) -> Verification:
    """Refuse what cannot be verified, before any weight is read."""
    if context is not None and context < SHORTEST_CONTEXT:
        raise ValueError(f"--context must be {SHORTEST_CONTEXT} or more, not {context}")
    name, _ = first_usable(config.device, lambda plugin, backend: plugin.probe(backend))
    notes = ["One replica ran, since all are alike"] * (config.data_parallel_size > 1)
    own = {"language_model_only": True, "max_logprobs": TOP, "logprobs_mode": "raw_logprobs"}
    # A device's own speculation changes no bit, and would leave few plain decodes to verify.
    own["speculative_config"] = config.speculative_config or NO_SPECULATION
    config = config.model_copy(update=own | {"device": name, "data_parallel_size": 1})
    model = load_model_info(config)
    if model.pooling:
        raise ValueError(
            f"{config.model} embeds, scores or classifies, and only the logprobs of a model that "
            f"generates can be verified; `core conformance {name}` tests the ops of encoders"
        )
    if context is not None:
        _check_context(context, model.max_model_len)
    _check_judge(against, why_not_transformers(model, config))
    if model.tracing and "vision_config" in model.tracing.settings:
        notes.append("Only text was verified: the vision tower did not run")
    return Verification(config, model, notes=notes)


def _check_judge(against: Against, reason: str | None) -> None:
    if against == "transformers" and reason:
        raise ValueError(f"transformers cannot be the judge, since {reason}; leave out --against")


def _check_context(context: int, limit: int) -> None:
    if context > limit:
        raise ValueError(
            f"The long case needs a context of {context:,} tokens, but only {limit:,} fit; lower "
            "--context, or raise max_model_len or the size of the KV cache if the model allows"
        )


def _run_engine(
    done: Verification, names: list[str], context: int | None, announce: Callable[[str], None]
) -> list[Case]:
    announce("loading the model")
    with rejected_kernels() as rejections:
        try:
            _, model, engine = launch(done.config)
        except Exception as error:
            if _is_refusal(error):
                raise
            message = f"The model does not load: {describe(error)}"
            done.findings.append(Finding(message, traceback=frames_of(error)))
            return []
        with contextlib.ExitStack() as stack:
            stack.callback(_close, engine, done)
            runner = engine.runner
            done.settings, done.capabilities = runner.settings, runner.capabilities
            limit = min(runner.settings.max_model_len, runner.capacity)
            context = context or max(min(DEFAULT_CONTEXT, limit), SHORTEST_CONTEXT)
            _check_context(context, limit)
            if context < runner.settings.max_model_len:
                done.notes.append(
                    f"Positions from {context:,} to {runner.settings.max_model_len:,} were not "
                    "tried; --context goes further"
                )
            limits = runner.settings.max_model_len, runner.capacity
            processor = InputProcessor(model, done.config, *limits)
            suite, cases = Cases(engine, processor, context), []
            for name in names:
                announce(name)
                cases.append(suite.run(name))
    for each in dict.fromkeys(rejections):
        message = f"{each}, so the reference ran in its place"
        if each.refused:
            done.notes.append(message)
        else:
            done.findings.append(Finding(message, op=each.op, confirmed=True))
    return cases


def _close(engine: Engine, done: Verification) -> None:
    """A device that a case has crashed often fails to close too, which must not cost the report."""
    try:
        engine.close()
    except Exception as error:
        message = f"The worker does not close: {describe(error)}"
        done.findings.append(Finding(message, traceback=frames_of(error)))


def _is_refusal(error: Exception) -> bool:
    """Whether core refused an option, the files or the memory, which are the user's to mend."""
    calls = {frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)}
    from_worker = not calls.isdisjoint([load_graph.__code__, ModelRunner._start.__code__])
    return isinstance(error, TooLittleMemory if from_worker else (ValueError, OSError))


def _expected(
    done: Verification,
    reference: Reference,
    answers: list[Answer],
    against: Against,
    announce: Callable[[str], None],
) -> list[Floats]:
    if not answers:
        return []
    reason = why_not_transformers(done.model, done.config, done.settings)
    if against == "reference":
        reason = "--against asks for it"
    elif reason is None:
        announce("transformers in float32")
        try:
            expected = logprobs_of(functools.partial(transformers_logits, done.model), answers)
        except Exception as error:  # A model's code can raise anything.
            reason = f"transformers fails on this model ({describe(error):.300})"
        else:
            done.judge = Judge("transformers", "it reads the same files by itself")
            return expected
    _check_judge(against, reason)
    done.judge = Judge(f"the reference worker on {'torch' if has_torch() else 'numpy'}", reason)
    announce(f"{done.judge.name} in float32")
    return logprobs_of(reference.logits, answers)


def _name_ops(
    done: Verification, reference: Reference, cases: list[Case], announce: Callable[[str], None]
) -> None:
    """Audit the ops, and if that explains no failed case, search the shortest of those."""
    failed = [
        (case, outcome)
        for case, outcome in zip(cases, done.outcomes, strict=True)
        if outcome.outcome == "fail" and case.recorded and not case.finding
    ]
    if fallback_op(reference.graph):
        reason = "transformers runs this model whole, with the device's attention and sampler"
        done.outcomes.append(Outcome(AUDIT, "skip", reason))
        done.findings += [Finding(f"No op can be named, since {reason}")] if failed else []
        return
    assert done.settings is not None
    announce(AUDIT)
    locator = Locator(_trials(done, reference), thorough=not done.settings.shapes)
    found: dict[object, Finding] = {}
    scopes = {"all": locator.audited, "positional": locator.positional}
    audits = [(case.steps, scopes[case.audit]) for case in cases if case.audit and case.recorded]
    for finding in filter(None, itertools.starmap(locator.audit, audits)):
        found.setdefault((finding.layer, finding.op, finding.weight), finding)
    if count := len({node for _, nodes in audits for node in nodes}):
        summary = f"{count} of {len(locator.nodes)} ops, on the reference's inputs"
        summary = "see the finding" if found else summary
        done.outcomes.append(Outcome(AUDIT, "fail" if found else "pass", summary))
    done.findings += found.values()
    if failed and not found:
        announce("searching for the first op that differs")
        case, outcome = min(failed, key=lambda pair: pair[0].steps.starts[-1])
        find = locator.find_variance if "same_bits" in outcome.figures else locator.search
        steps = replace(case.steps, suspect=int(outcome.figures.get("first_wrong_position") or 0))
        done.findings.append(find(steps) or Finding(_unexplained(done, case)))


def _trials(done: Verification, reference: Reference) -> Trials:
    """Pieces run with the settings that the whole model got, which they could not resolve alone."""
    settings, capabilities = done.settings, done.capabilities
    assert settings is not None and capabilities is not None
    same = "dtype", "quantization", "kv_cache_dtype", "block_size", "max_model_len", "max_num_seqs"
    options = {name: getattr(settings, name) for name in (*same, "max_num_batched_tokens")}
    sharded = done.config.model_copy(update=options | {"pipeline_parallel_size": 1})
    local = sharded.model_copy(update={"tensor_parallel_size": 1})
    own = done.device.worker()
    with contextlib.closing(worker_for(reference.graph, own, local)) as host:
        new_worker = done.device.worker if host is own else lambda: on_plain_torch(local)
    if host is not own:
        done.notes.append("The device lacks an op of this model, so plain torch ran all of it")
    named = Input.name in capabilities.ops
    one_rank = all_ranks = Replayer(new_worker, local, named)
    if sharded.tensor_parallel_size > 1:
        all_ranks = Replayer(lambda: open_worker(sharded)[1], sharded, named)
    return Trials(reference, settings, one_rank, all_ranks)


def _unexplained(done: Verification, case: Case) -> str:
    suspects = ["the sampler", "something that a worker keeps between steps"]
    suspects += ["overlapped steps"] * bool(done.capabilities and done.capabilities.overlaps)
    suspects += ["the pipeline's stages"] * (done.config.pipeline_parallel_size > 1)
    if done.judge and done.judge.name == "transformers" and not case.traceback:
        suspects.append("core's definition of the model (try --against reference)")
    return (
        f"No op differs from the reference worker's when the steps of the case '{case.name}' run "
        f"again. That leaves {', or '.join(suspects)}"
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    log = logging.getLogger("core")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
