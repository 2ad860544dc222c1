"""The requests that the engine is given, and what it answers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from core.engine.block_pool import BlockPool
from core.engine.engine import Engine, take_outputs
from core.engine.input_processor import InputProcessor
from core.engine.request import PendingOutputs
from core.outputs import RequestOutput
from core.plugin.step import Floats, Ints
from core.sampling_params import SamplingParams
from core.testing.verify import sampling
from core.testing.verify.findings import Finding, frames_of
from core.testing.verify.prompts import Prompts
from core.testing.verify.steps import Step, Steps, recording

TOP = 10
"""At each position, the logprobs of so many of the likeliest tokens are compared."""
SHORTEST_CONTEXT = 48
BATCH_LENGTHS = (33, 5, 70, 1, 17, 48, 2, 16, 31, 9)
FAR_BLOCKS = 32

Request = tuple[list[int], SamplingParams]
Audit = Literal["all", "positional"] | None
"""Which ops are also tried alone on a case's steps."""


@dataclass(frozen=True)
class Answer:
    """The logprobs that the engine gave for one request."""

    tokens: tuple[int, ...]
    """Those that the model read: the prompt, and all of the output but its last token."""
    prompt_length: int
    positions: Ints
    """For each row, the position of the token after which its logprobs hold."""
    candidates: Ints
    """[rows, TOP + 1]: the token that came next, and the likeliest ones."""
    logprobs: Floats
    cached: int

    @classmethod
    def of(cls, output: RequestOutput) -> Answer:
        prompt, completion = output.prompt_token_ids, output.outputs[0]
        tokens = (*prompt, *completion.token_ids[:-1])
        rows = [
            row for row in [*(output.prompt_logprobs or ()), *(completion.logprobs or ())] if row
        ]
        # A row is one short if the token that came next is among the likeliest.
        ids = [[*row, *row][: TOP + 1] for row in rows]
        logprobs = [
            [row[token].logprob for token in own] for row, own in zip(rows, ids, strict=True)
        ]
        positions = np.arange(len(tokens) - len(rows), len(tokens), dtype=np.int32)
        arrays = np.array(ids, np.int32), np.array(logprobs, np.float32)
        return cls(tokens, len(prompt), positions, *arrays, output.num_cached_tokens)


@dataclass
class Case:
    name: str
    audit: Audit
    summary: str = ""
    answers: list[Answer] = field(default_factory=list)
    twins: list[tuple[Answer, Answer]] = field(default_factory=list)
    """Answers to one request, which a batch-invariant device gives in the same bits."""
    recorded: list[Step] = field(default_factory=list)
    finding: Finding | None = None
    """A fault that it takes no reference to see."""
    traceback: tuple[str, ...] = ()
    """Set if the engine raised, or a request failed."""
    skipped: bool = False

    @property
    def steps(self) -> Steps:
        return Steps([step.plan.batch for step in self.recorded])


class Cases:
    """Runs the cases on an engine. `context` is the length that the long one reaches."""

    def __init__(self, engine: Engine, processor: InputProcessor, context: int) -> None:
        self._engine, self._processor, self._context = engine, processor, context
        self._prompts = Prompts(processor.model)
        self._settings = engine.runner.settings
        self._long: list[int] = []

    def run(self, name: str) -> Case:
        run, audit = CASES[name]
        case = Case(name, audit)
        self._engine.reset_prefix_cache()  # So that the case's steps depend on no others.
        try:
            run(self, case)
        except Exception as error:  # Whatever a worker raises, it is what we came to find.
            case.traceback = frames_of(error)
            self._engine.abort_all()
        return case

    def short(self, case: Case) -> None:
        case.answers = self._answer([self._request(100, 24, scored=True)], case.recorded)
        case.summary = f"{len(case.answers[0].tokens)} tokens"

    def batch(self, case: Case) -> None:
        requests = [self._request(n, 8, scored=n % 2 == 1) for n in BATCH_LENGTHS]
        together = self._answer(requests, case.recorded, per_step=2)
        alone = []
        for request in requests:
            self._engine.reset_prefix_cache()
            alone += self._answer([request], [])
        case.answers, case.twins = together + alone, list(zip(together, alone, strict=True))
        case.summary = f"{len(requests)} requests, together and alone"

    def prefix(self, case: Case) -> None:
        first = self._request(2 * self._settings.block_size + 21, 16)
        second = [*first[0][:-5], *self._prompts.make(9)[-5:]], first[1]
        self._answer([first], case.recorded)
        [warm] = self._answer([second], case.recorded)
        if not warm.cached:
            case.skipped, case.summary = True, "prefix caching is off, or no whole block fits"
            return
        self._engine.reset_prefix_cache()
        [cold] = self._answer([second], [])
        case.answers, case.twins = [warm, cold], [(warm, cold)]
        case.summary = f"{warm.cached} tokens reused"

    def draws(self, case: Case) -> None:
        """The second run asks for no logits, since a device may then take a shorter way."""
        each = sampling.parameters(self._processor.model.vocab_size)
        requests = [(self._prompts.make(12), params) for params in each]
        plain: list[Step] = []
        self._generate(requests, case.recorded, logits=True)
        self._engine.reset_prefix_cache()
        self._generate(requests, plain)
        case.finding = sampling.check(case.recorded, plain, self._settings.dtype)
        case.summary = f"{sum(len(step.plan.draws) for step in case.recorded)} draws"
        for step in case.recorded:
            step.result = None

    def long_decode(self, case: Case) -> None:
        """Its prompt has no logprobs, so that it is prefilled in chunks of the full size."""
        request = self._request(self._context, 24)
        case.answers = self._answer([request], case.recorded)
        self._long = list(case.answers[0].tokens)
        case.summary = f"up to position {len(self._long) - 1:,}"

    def long_prefill(self, case: Case) -> None:
        """It scores the tokens of the long decode, so that the judge reads them only once."""
        tokens = self._long or self._prompts.make(self._context - 1)
        case.answers = self._answer([(tokens, _params(1, scored=True))], case.recorded)
        case.summary = f"{len(tokens):,} tokens"

    def far_blocks(self, case: Case) -> None:
        size = self._settings.block_size
        for pool in self._engine.scheduler.cache.pools:
            _scatter(pool, size)
        requests = [self._request(min(2 * size + 9, 300), 12) for _ in range(2)]
        case.answers = self._answer(requests, case.recorded)
        case.summary = f"up to slot {(case.steps.last_block + 1) * size - 1:,}"

    def _request(self, length: int, new: int, scored: bool = False) -> Request:
        return self._prompts.make(min(length, self._context - new)), _params(new, scored)

    def _answer(
        self, requests: Sequence[Request], steps: list[Step], **options: Any
    ) -> list[Answer]:
        return [Answer.of(output) for output in self._generate(requests, steps, **options)]

    def _generate(
        self,
        requests: Sequence[Request],
        steps: list[Step],
        per_step: int | None = None,
        logits: bool = False,
    ) -> list[RequestOutput]:
        """With `per_step`, requests arrive so many at a time, while earlier ones decode."""
        prompts = [{"prompt_token_ids": tokens} for tokens, _ in requests]
        admitted = self._processor.admit(prompts, [params for _, params in requests])
        waiting, count = list(admitted), per_step or len(admitted)
        pending: PendingOutputs = {}
        with recording(self._engine.runner, steps, logits):
            while waiting or self._engine.busy:
                self._engine.add(waiting[:count], pending, streamed=False)
                del waiting[:count]
                self._engine.step()
        outputs, errors = take_outputs(pending)
        if errors:
            raise next(iter(errors.values()))
        by_id = {output.request_id: output for output in outputs}
        return [by_id[request.id] for request in admitted]


CASES: dict[str, tuple[Callable[[Cases, Case], None], Audit]] = {
    "short context": (Cases.short, None),
    "mixed batch": (Cases.batch, "all"),
    "prefix cache": (Cases.prefix, None),
    "seeded sampling": (Cases.draws, None),
    "long decode": (Cases.long_decode, "positional"),
    "long prefill": (Cases.long_prefill, None),
    "far cache blocks": (Cases.far_blocks, "positional"),
}


def _params(new: int, scored: bool) -> SamplingParams:
    return SamplingParams(
        max_tokens=new,
        seed=1,
        logprobs=TOP,
        prompt_logprobs=TOP if scored else None,
        ignore_eos=True,
        detokenize=False,
    )


def _scatter(pool: BlockPool, block_size: int) -> None:
    """Have the pool hand out its first and last blocks next, as it would only after long use.

    Between them come blocks that lie a large power of two of slots from the first ones, which an
    index of too few bits confuses with those.
    """
    held = {pool.allocate() for _ in range(pool.free)}
    stride = (1 << max(pool.size * block_size - 1, 1).bit_length() - 1) // block_size
    wanted = [block for n in range(FAR_BLOCKS) for block in (1 + n, 1 + n + stride, pool.size - n)]
    first = [block for block in dict.fromkeys(wanted) if block in held]
    for block in [*held.difference(first), *reversed(first)]:  # The last released is the next used.
        pool.release(block)
