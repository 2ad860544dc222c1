"""Shards of a graph on the torch worker, with a thread for each rank."""

import itertools
import pickle
import queue
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from core.config import EngineConfig
from core.executor.model_runner import ModelRunner
from core.graph.sharding import shard
from core.plugin import Batch, GroupSizes, Parts, PhiloxGenerator, Rank
from core.plugin.step import greedy_plan
from core.reference import TorchAttention, TorchWorker


class Mailboxes:
    """A communicator among threads."""

    def __init__(self, rank, boxes, capturable):
        self.rank, self.boxes, self.capturable = rank, boxes, capturable

    def send(self, x, rank):
        self.boxes[self.rank.index, rank].put(x.cpu().clone())

    def receive(self, like, rank):
        return self.boxes[rank, self.rank.index].get(timeout=60).to(like.device)

    def _everyones(self, x):
        for rank in self.rank.group:
            self.send(x, rank)
        return [self.receive(x, rank) for rank in self.rank.group]

    def all_reduce(self, x):
        return sum(self._everyones(x))

    def all_gather(self, x):
        return torch.cat(self._everyones(x), 1)

    def close(self):
        pass


def logits_of(
    graph, tensor, stages, tokens, worker=TorchWorker, capturable=False, decoded=1, inputs=None
):
    """For all tokens but the first two, which go in a step that asks for no logits.

    Each of the last `decoded` tokens has a step of its own. `inputs` has the one value of each
    named input.
    """
    size, block = tensor * stages, max(len(tokens), 16)
    boxes = {(a, b): queue.Queue() for a in range(size) for b in range(size)}
    shards = pickle.loads(pickle.dumps(shard(graph, tensor, stages)))
    config = EngineConfig(
        model="graph", num_gpu_blocks_override=1, max_num_seqs=1, block_size=block
    )
    edges = 0, 2, *range(len(tokens) - decoded, len(tokens) + 1)
    slots = np.ones((1, 2), np.int32) if graph.state_bytes else None
    groups = GroupSizes(windows={}, state_slots=2 if graph.state_bytes else 0)

    def run(index):
        rank = Rank(index=index, size=size, stages=stages)
        parts = Parts(
            rank=rank,
            attention=TorchAttention(),
            generator=PhiloxGenerator(),
            communicator=Mailboxes(rank, boxes, capturable),
        )
        runner, found = ModelRunner(worker(parts), shards[index], config, block, groups), []
        for start, stop in itertools.pairwise(edges):
            arrays = tokens[start:stop], [0, stop - start], [start], [[1]]
            batch = Batch(
                *(np.array(values, np.int32) for values in arrays), block, state_slots=slots
            )
            plan = greedy_plan(batch, np.arange(stop - start if start else 0, dtype=np.int32))
            named = {k: np.full((stop - start, 1), v, "f") for k, v in (inputs or {}).items()}
            found.append(runner.run(replace(plan, return_logits=True, inputs=named)).logits)
        return np.concatenate(found) if rank.samples else None

    with ThreadPoolExecutor(size) as pool:
        (logits,) = [found for found in pool.map(run, range(size)) if found is not None]
    return logits
