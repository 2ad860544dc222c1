"""Builds draws (a row's sampling parameters), and has a worker sample them from given logits."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from core.plugin import BIAS, DRAW, NO_TOKEN, StepPlan, StepResult
from core.testing.conformance.bench import Bench
from core.testing.conformance.check import expect
from core.testing.conformance.device import Device
from core.testing.conformance.maths import Array
from core.testing.harness import Chunk, table


@dataclass(kw_only=True)
class Draw:
    """A record of `DRAW`, with its history, biases and mask in place of offsets."""

    row: int = 0
    """The row of the `Sampler`'s logits to sample from."""
    seed: int = 0
    position: int = 1
    token: int = NO_TOKEN
    logprobs: int = -1
    temperature: float = 0
    top_p: float = 1
    min_p: float = 0
    top_k: int = 0
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    prompt: Sequence[int] = ()
    output: Sequence[int] = ()
    biases: Mapping[int, float] = field(default_factory=dict)
    allowed: Sequence[int] | None = None

    def __str__(self) -> str:
        usual = vars(Draw())
        unusual = [f"{k}={v!r:.60}" for k, v in vars(self).items() if v != usual[k] and k != "row"]
        return f"a draw with {', '.join(unusual)}" if unusual else "a greedy draw"


def with_draws(plan: StepPlan, draws: Sequence[Draw], vocabulary: int) -> StepPlan:
    records: list[tuple[Any, ...]] = []
    history: list[int] = []
    biases: list[tuple[int, float]] = []
    masks: list[Sequence[int]] = []
    for draw in draws:
        fields = vars(draw) | {
            "history_start": len(history),
            "output_start": len(history) + len(draw.prompt),
            "history_stop": len(history) + len(draw.prompt) + len(draw.output),
            "bias_start": len(biases),
            "bias_stop": len(biases) + len(draw.biases),
            "mask": -1 if draw.allowed is None else len(masks),
        }
        records.append(tuple(fields[name] for name in DRAW.names or ()))
        history += [*draw.prompt, *draw.output]
        biases += draw.biases.items()
        if draw.allowed is not None:
            masks.append(draw.allowed)
    bits = np.zeros((len(masks), -(-vocabulary // 32) * 32), np.uint8)
    for row, tokens in zip(bits, masks, strict=True):
        row[list(tokens)] = 1
    return replace(
        plan,
        draws=np.array(records, DRAW),
        history=np.array(history, np.int32),
        biases=np.array(biases, BIAS),
        masks=np.packbits(bits, axis=1, bitorder="little").view(np.uint32),
    )


class Sampler(Bench):
    """A model whose logits for token t are `logits[t]`, which every dtype must hold exactly."""

    def __init__(self, device: Device, logits: Array) -> None:
        self.logits = np.atleast_2d(logits).astype(np.float32)
        super().__init__(device, table(self.logits), "sampling", context=16, sequences=32, room=32)

    def batches(
        self, draws: Sequence[Draw]
    ) -> Iterator[tuple[Sequence[Draw], StepPlan, StepResult]]:
        """Sample `draws` in as many steps as needed. Yields each step's draws, plan and result."""
        most = self.settings.max_num_seqs
        for start in range(0, len(draws), most):
            batch = draws[start : start + most]
            chunks = [Chunk([draw.row], [block]) for block, draw in enumerate(batch, 1)]
            plan = with_draws(self.plan(chunks), batch, self.logits.shape[1])
            result = self.run(plan)
            expect(
                result.tokens.shape == (len(batch),),
                f"StepResult.tokens has the shape {result.tokens.shape} for {len(batch)} draws",
            )
            yield batch, plan, result

    def tokens(self, draws: Sequence[Draw]) -> list[int]:
        return [token for *_, result in self.batches(draws) for token in result.tokens.tolist()]

    def expect_tokens(self, cases: Mapping[str, tuple[Draw, int]]) -> None:
        """Check in one batch that each draw gives its token. The keys state the rules."""
        tokens = self.tokens([draw for draw, _ in cases.values()])
        for (rule, (draw, wanted)), token in zip(cases.items(), tokens, strict=True):
            expect(token == wanted, f"{rule}, but {draw} gave token {token} instead of {wanted}")
