"""The scheduler: continuous batching, priorities, chunked prefill and preemption."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Mapping

from core.engine.kv_cache import KvCacheManager
from core.engine.pace import Pace
from core.engine.request import Sequence
from core.engine.waiting import WaitingQueue
from core.plugin import Settings

Chunk = tuple[Sequence, int]
"""A sequence and how many of its tokens to compute in a step. A decode is a chunk of one."""

LOOK_AHEAD = 256
"""How far down the queue to look for a short prefill that may run beside a long one."""
LONGEST_WAIT = 16
"""On a device that cannot mix prefill with decode, at least one step in this many decodes."""
BACKLOG = 2
"""`prefill_budget` is lifted once pending prefills outnumber decodes by this factor."""


def _prefill_share(budget: int, decodes: int) -> int:
    """Decodes count against a budget, but prefills always keep half of it."""
    return max(budget - decodes, (budget + 1) // 2)


def _first_stop(sequence: Sequence) -> int:
    """The earliest position at which its next chunk may end."""
    run = sequence.run_around(sequence.cached + 1)
    return run.stop if run else sequence.cached + 1


def _priority(sequence: Sequence) -> int:
    return sequence.request.priority


class Scheduler:
    """Serves the most urgent first, and equals in their order of arrival.

    It preempts the least urgent sequence that started last, so the oldest of the most urgent
    always advances. Among equals, a waiting prompt is overtaken only during a long prefill, by
    prompts under half of what that has left. The long prefill ends, so no equal starves.
    """

    def __init__(
        self,
        cache: KvCacheManager,
        settings: Settings,
        mixed_batches: bool,
        prefill_budget: int,
        pace: Pace | None = None,
    ) -> None:
        self.cache = cache
        self.settings = settings
        self.mixed_batches = mixed_batches
        self.prefill_budget = prefill_budget
        """A step's tokens, unless there is a backlog. A prefill with more left counts as long."""
        self._pace = pace
        self.running: dict[Sequence, None] = {}
        """An ordered set: the most urgent first, and among equals the first to start."""
        self.waiting = WaitingQueue()
        self.followers: dict[Sequence, list[Sequence]] = {}
        """The other choices of a request, which queue once the first has prefilled the prompt."""
        self.preemptions = 0
        self._scored_rows = self._room = 0
        self._undoable: Mapping[Sequence, int] = {}
        self._steps = itertools.count(1)
        self._turns = itertools.cycle(["long", "decoding", "shorter"])

    @property
    def queued(self) -> int:
        return len(self.waiting) + sum(map(len, self.followers.values()))

    def add(self, first: Sequence, *others: Sequence) -> None:
        """Queue the choices of one request. They share the full blocks of its prompt."""
        self.waiting.append(first)
        shared = (len(first.request.prompt_tokens) - 1) // self.cache.block_size
        if not (others and shared):
            for sequence in others:
                self.waiting.append(sequence)
            return
        salt = first.blocks.salt if self.cache.prefix_caching else os.urandom(32)
        for sequence in first, *others:
            sequence.blocks.salt, sequence.blocks.shared = salt, shared
        self.followers[first] = list(others)

    def remove(self, sequence: Sequence) -> None:
        self.running.pop(sequence, None)
        self.waiting.discard(sequence)
        self.cache.release(sequence.blocks)
        self._queue_followers(sequence)

    def withdraw(self, sequences: list[Sequence]) -> None:
        """Take back the choices of a request that is to be added again later."""
        for sequence in sequences:
            self.preemptions += sequence in self.running
            self.remove(sequence)
            sequence.forget_cache()

    def expected_hit(self, sequence: Sequence) -> int:
        """How many tokens the prefix cache would give a sequence that started now."""
        _, blocks = self.cache.look_up(sequence.blocks, sequence.tokens, sequence.reusable)
        return blocks * self.cache.block_size

    def schedule(
        self, may_preempt: bool = True, undoable: Mapping[Sequence, int] | None = None
    ) -> list[Chunk]:
        """The next step's chunks. Until `advance` is called, scheduling again loses nothing.

        Until the next call, each `undoable` sequence can go back into its last chunk, which began
        at the given position. There are no chunks if the cache has no room for that.
        """
        if self.cache.groups and not self._begin(undoable or {}):
            return []
        if not (self._admit_urgent(may_preempt) and self._allocate_or_preempt(may_preempt)):
            return []
        self._scored_rows = self.settings.max_scored_rows
        # `uncomputed` is inlined, since hundreds of calls a step would show on a fast device.
        decoding = [(s, 1) for s in self.running if len(s.tokens) - s.cached == 1]
        if len(decoding) == len(self.running) and not self.waiting:
            return decoding
        prompts = [s for s in self.running if len(s.tokens) - s.cached > 1]
        if not self.mixed_batches:
            self._room = self.settings.max_num_batched_tokens
            return self._schedule_unmixed(decoding, prompts)
        tokens = self._room = self.settings.max_num_batched_tokens - len(decoding)
        if len(prompts) + len(self.waiting) <= BACKLOG * max(len(decoding), 1):
            tokens = min(tokens, _prefill_share(self.prefill_budget, len(decoding)))
            if decoding and self._pace and (budget := self._pace.budget):
                # Beside many decodes, a smaller share would hardly shorten the step.
                tokens = min(tokens, max(_prefill_share(budget, len(decoding)), len(decoding)))
        return decoding + self._schedule_prefills(tokens, prompts)

    def advance(self, chunks: list[Chunk]) -> None:
        """Mark the chunks as computed, and add the blocks that they filled to the prefix cache."""
        size = self.cache.block_size
        for sequence, count in chunks:
            cached = sequence.cached = sequence.cached + count
            changed = cached % size < count or sequence.blocks.state  # A full block, or a state.
            if changed and not sequence.finish_reason:
                self.cache.advance(sequence.blocks, sequence.tokens, cached)
                if sequence.blocks.cached_blocks >= sequence.blocks.shared:
                    self._queue_followers(sequence)

    def _begin(self, undoable: Mapping[Sequence, int]) -> bool:
        """Free what only earlier steps needed. False if there is no room to keep what may be."""
        cache = self.cache
        for each in self._undoable:
            each.cached = cache.settle(each.blocks, each.cached)
        self._undoable = {}
        if undoable:
            sequences = min(len(self.running) + self.queued, self.settings.max_num_seqs)
            if not cache.can_undo(len(undoable), sequences):
                return False
            self._undoable = undoable
        for each in self.running:
            each.cached = cache.begin_step(each.blocks, each.cached, undoable.get(each))
        return True

    def _queue_followers(self, sequence: Sequence) -> None:
        """They join the front of the queue, since their request has already waited its turn."""
        for follower in reversed(self.followers.pop(sequence, ())):
            if not follower.finish_reason:
                self.waiting.prepend(follower)

    def _schedule_prefills(
        self, tokens: int, prompts: list[Sequence], beside: Sequence | None = None
    ) -> list[Chunk]:
        """Spend `tokens` on prefills in order. A long prefill offers half to much shorter ones."""
        chunks: list[Chunk] = []
        queue = self._next_prompts(prompts, beside)
        while tokens > 0 and (sequence := next(queue, None)):
            own = self._chunk(sequence, (tokens + 1) // 2)
            if sequence.uncomputed > max(self.prefill_budget, tokens):
                others = self._schedule_prefills(tokens - own, prompts, sequence)
                chunks += others
                tokens -= sum(count for _, count in others)
            own += self._chunk(sequence, tokens - own, own)
            if not own:
                break
            chunks.append((sequence, own))
            tokens -= own
        return chunks

    def _schedule_unmixed(self, decoding: list[Chunk], prompts: list[Sequence]) -> list[Chunk]:
        """One prefill, or else all decodes. A long prefill alternates with those and short ones."""
        if decoding and next(self._steps) % LONGEST_WAIT == 0:
            return decoding
        sequence = next(self._next_prompts(prompts), None)
        turn = next(self._turns)
        if sequence and sequence.uncomputed > self.prefill_budget:
            if turn == "decoding" and decoding:
                return decoding
            while turn == "shorter" and sequence.uncomputed > self.prefill_budget:
                shorter = next(self._next_prompts(prompts, sequence), None)
                if shorter is None:
                    break
                sequence = shorter
        if sequence and (count := self._chunk(sequence, self.prefill_budget)):
            return [(sequence, count)]
        return decoding

    def _chunk(self, sequence: Sequence, tokens: int, given: int = 0) -> int:
        """How many of `tokens` the sequence can use, beyond those already `given` to it.

        An unbroken run of tokens may exceed that share, though never the step's room.
        """
        start, done = sequence.cached, sequence.cached + given
        if sequence.request.unbroken and not given:
            tokens = max(tokens, _first_stop(sequence) - start)
        count = max(min(sequence.uncomputed - given, tokens, self._room), 0)
        if sequence.unscored:
            count = min(count, self._scored_rows)
        if self.cache.groups and count:
            stop = self.cache.fit_chunk(sequence.blocks, start, done + count, len(sequence.tokens))
            count = max(stop - done, 0)
        if sequence.request.unbroken and (run := sequence.run_around(done + count)):
            count = max(run.start - done, 0)
        if sequence.unscored:
            self._scored_rows -= count
        self._room -= count
        return count

    def _next_prompts(
        self, started: list[Sequence], beside: Sequence | None = None
    ) -> Iterator[Sequence]:
        """Prefills: first from `started`, then the queue.

        To run `beside` a long one, they must be as urgent, with under half as many tokens left.
        """
        below = beside.uncomputed / 2 if beside else math.inf
        last = _priority(beside) if beside else math.inf
        while sequence := next((s for s in started if s.uncomputed < below), None):
            if _priority(sequence) > last:
                break
            started.remove(sequence)
            yield sequence
        while len(self.running) < self.settings.max_num_seqs:
            queue = itertools.islice(self.waiting.most_urgent(), LOOK_AHEAD)
            sequence = next((s for s in queue if len(s.tokens) < below), None)
            if sequence is None or _priority(sequence) > last or not self._admit(sequence):
                return
            yield sequence

    def _admit_urgent(self, may_preempt: bool) -> bool:
        """Start sequences that outrank a running one, which gives up its place if need be.

        This stops at a step's worth of prefill, so that none is preempted before it has to be.
        """
        while self.waiting and self.running:
            sequence = next(iter(self.waiting))
            priority = _priority(sequence)
            if priority >= _priority(next(reversed(self.running))):
                break
            ahead = sum(s.uncomputed for s in self.running if s.request.priority <= priority)
            if ahead >= self.settings.max_num_batched_tokens:
                break
            if len(self.running) >= self.settings.max_num_seqs or not self._admit(sequence):
                if not may_preempt:
                    return False
                self._preempt_last()
        return True

    def _allocate_or_preempt(self, may_preempt: bool) -> bool:
        """Give every running sequence room for its smallest chunk."""
        short = [s for s in self.running if s.cached >= s.blocks.capacity or s.request.unbroken]
        for sequence in short:
            length = len(sequence.tokens)  # All are cached if its last step is still in flight.
            while sequence in self.running and not self.cache.grow(
                sequence.blocks, length, min(_first_stop(sequence), length)
            ):
                if not may_preempt:
                    return False
                self._preempt_last()
        return True

    def _preempt_last(self) -> None:
        sequence, _ = self.running.popitem()
        self.cache.release(sequence.blocks)
        sequence.cached = 0
        self.waiting.prepend(sequence)
        self.preemptions += 1

    def _admit(self, sequence: Sequence) -> bool:
        """Start a waiting sequence, if the KV cache has room for all of its tokens."""
        cached = self.cache.admit(sequence.blocks, sequence.tokens, sequence.reusable)
        if cached is None:
            return False
        sequence.cached = cached
        self.waiting.discard(sequence)
        last = next(reversed(self.running), sequence)
        self.running[sequence] = None
        if _priority(sequence) < _priority(last):
            self.running = dict.fromkeys(sorted(self.running, key=_priority))
        sequence.request.note_scheduled(cached)
        if sequence.blocks.cached_blocks >= sequence.blocks.shared:
            self._queue_followers(sequence)
        return True
