"""A rank's process in the collectives checks: runs its shard of each trial, saves the logits."""

from __future__ import annotations

import faulthandler
import os
import pickle
import sys
from dataclasses import replace
from pathlib import Path

from core.executor.discovery import create_worker, find_plugin
from core.plugin import Backend, Rank
from core.testing.conformance.ranks import DEADLINE, Outputs, Trial, outputs_file
from core.testing.conformance.steps import split
from core.testing.harness import Chunk, Harness


def _run(backend: Backend, rank: Rank, trial: Trial) -> Outputs:
    """Run a step without logits, then prefills, then decodes. Early stages may run ahead."""
    worker = create_worker(backend, rank)
    outputs: Outputs = {}
    output = trial.graphs[rank.index].output
    with Harness(worker, output, logits_only=True, **trial.options) as harness:
        width = -(-harness.settings.max_model_len // harness.settings.block_size)
        blocks = [range(1 + i * width, 1 + (i + 1) * width) for i in range(len(trial.sequences))]

        def chunks(part: slice) -> list[Chunk]:
            return [
                Chunk(tokens[part], own, len(tokens[: part.start]))
                for tokens, own in zip(trial.sequences, blocks, strict=True)
            ]

        for part in slice(0, 1), slice(1, -2), slice(-2, -1), slice(-1, None):
            for step in split(chunks(part), harness.settings, trial.mixed):
                plan = harness.plan(list(step.values()), None if part.start else [])
                logits = harness.run(replace(plan, return_logits=True)).logits
                if rank.samples and part.start and logits is not None:
                    places = [
                        (i, c.cached + n) for i, c in step.items() for n in range(len(c.tokens))
                    ]
                    outputs.update(zip(places, logits, strict=False))
    worker.close()  # The harness has closed it already; closing twice must be safe.
    return outputs


def main(device: str, index: int, folder: Path) -> None:
    backend = find_plugin(device).load()
    trials: list[Trial] = pickle.loads((folder / "trials").read_bytes())
    for number, trial in enumerate(trials):
        # The watchdog shows where a rank is stuck, and ends it even if the parent was killed.
        faulthandler.dump_traceback_later(0.95 * DEADLINE, exit=True)
        size = len(trial.graphs)
        rank = Rank(
            index=index,
            size=size,
            stages=trial.stages,
            rendezvous=f"file://{folder}/rendezvous{number}",
            local_index=index,
            local_size=size,
        )
        if not number:
            os.environ.update(backend.environment(rank))
        scratch = folder / f"{index}.unfinished"
        scratch.write_bytes(pickle.dumps(_run(backend, rank, trial)))
        scratch.rename(outputs_file(folder, number, index))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
