"""Schedules an encoder, whose texts run whole and keep no cache."""

from __future__ import annotations

from core.engine.scheduler import Chunk, Scheduler


class EncoderScheduler(Scheduler):
    """Packs texts, in order, into steps of `prefill_budget` tokens. A longer one runs alone."""

    def schedule(self, may_preempt: bool = True, undoable: object = None) -> list[Chunk]:
        room = self.prefill_budget - sum(len(sequence.tokens) for sequence in self.running)
        most = self.settings.max_num_seqs if self.mixed_batches else 1
        while self.waiting and len(self.running) < most:
            sequence = next(iter(self.waiting))
            room -= len(sequence.tokens)
            if room < 0 and self.running:
                break
            self.waiting.discard(sequence)
            self.running[sequence] = None
            sequence.request.note_scheduled(0)
        return [(sequence, len(sequence.tokens)) for sequence in self.running]

    def advance(self, chunks: list[Chunk]) -> None:
        for sequence, count in chunks:
            sequence.cached = count
