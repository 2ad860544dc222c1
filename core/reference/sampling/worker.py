"""A torch worker with static shapes that samples on its device, and overlaps its steps."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from core.plugin import Capabilities, Footprint, Graph, Settings, StepPlan, StepResult
from core.plugin.step import Floats
from core.reference.program import Forward, Values
from core.reference.sampling.sampler import Sampler
from core.reference.worker import TorchWorker

Collect = Callable[[], StepResult]


class Computed(NamedTuple):
    """What the latest step left on the device, to draw from."""

    logits: Tensor
    named: Callable[[], dict[str, Floats] | None]
    compiled: int
    """The count of compilations before it began."""


class SamplingWorker(TorchWorker):
    """Takes the arguments of `TorchWorker`, with `buckets` that pad every step.

    The sampler's stages go through `capture` too, each for a few numbers of rows. A subclass may
    fit `capture_stage`, `launch`, `download`, `fence` and `compilations` to its device.
    """

    _sampler: Sampler | None = None
    _computed: Computed | None = None
    _reported = 0

    def capabilities(self) -> Capabilities:
        return replace(super().capabilities(), overlaps=True)

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        footprint = super().load(graph, settings)
        if not graph.head:
            return footprint
        generator, device = self._parts.generator, self._capabilities.device
        self._sampler = Sampler(generator, device, graph.output.width, settings.shapes, self._stage)
        scratch = self._sampler.working_bytes(settings.logits_only)
        return replace(footprint, fixed=footprint.fixed + scratch)

    def start(self, blocks: int) -> None:
        super().start(blocks)
        with self._on_device():
            self.launch()  # Or the cache's zeros would be part of the first graph, not its input.
            if self._sampler and not self._settings.logits_only:
                for collect in self._sampler.warm_up(self.download):
                    self.fence()()
                    collect()

    def step(self, plan: StepPlan) -> Collect:
        compiled, self._computed = self.compilations(), None
        if self._sampler is None:
            collect = super().step(plan)
            with self._on_device():
                self.launch()
            return self._counting(collect, compiled)
        with self._on_device():
            tokens, *rest = self.upload(plan)
            if plan.batch.tokens.min() < 0:
                tokens = self._sampler.resolve(tokens)
            logits = self.forward((tokens, *rest), plan.batch.shape)
            del tokens, rest  # A lazy device would make outputs of any that it has yet to compute.
            self.launch()  # The device works while the host makes the noise.
            samples = self._parts.rank.samples
            named = self.named_outputs(plan, self.download) if samples else lambda: None
            self._computed = Computed(logits, named, compiled)
            return self._draw(plan)

    def redraw(self, plan: StepPlan) -> Collect:
        with self._on_device():
            return self._draw(plan)

    def close(self) -> None:
        self._sampler = self._computed = None
        super().close()

    def capture_stage(self, stage: Forward, inputs: Values) -> Forward:
        """Like `capture`, for a stage of the sampler, which uses no weight, cache or collective."""
        return self._capture(stage, inputs) if self._capture else stage

    def launch(self) -> None:
        """On a lazy device, start the ops that have gathered, as one graph. Must not wait."""

    def download(self, value: Tensor) -> Tensor:
        """Keep `value` from the next step. `.cpu()` of the result is read after the `fence`."""
        return value.clone()

    def fence(self) -> Callable[[], object]:
        """Returns a function that waits for the copies that `download` has begun, if any."""
        return lambda: None

    def compilations(self) -> int:
        """A running count. A device's own also sees the graphs that core did not ask for."""
        return len(self._captured) + (len(self._sampler.captured) if self._sampler else 0)

    def _stage(self, stage: Forward, inputs: Values) -> Forward:
        run = stage if self._settings.enforce_eager else self.capture_stage(stage, inputs)

        def launched(*given: Tensor) -> Values:
            outputs = run(*given)
            self.launch()  # Or each combination of stages would be a new graph.
            return outputs

        return launched

    def _draw(self, plan: StepPlan) -> Collect:
        """Every rank draws, since each needs the tokens for its next step."""
        assert self._sampler and self._computed, "A draw follows a step that gave logits"
        logits, named, compiled = self._computed
        if not self._parts.rank.samples:  # Core reads nothing of this rank's result.
            draws = plan.draws.copy()
            draws["logprobs"] = -1
            plan = replace(plan, draws=draws, return_logits=False)
        drawn, wait = self._sampler.draw(logits, plan, self.download), self.fence()

        def collect() -> StepResult:
            with self._on_device():
                wait()
                result = drawn()
            result.outputs = named()
            return result

        return self._counting(collect, compiled)

    def _counting(self, collect: Collect, compiled: int) -> Collect:
        """A device may compile in the background, so its count is complete only after the wait."""

        def collect_and_count() -> StepResult:
            result, before = collect(), max(compiled, self._reported)
            self._reported = self.compilations()
            result.compilations = max(self._reported - before, 0)
            return result

        return collect_and_count
