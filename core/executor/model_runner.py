"""A worker with a model on it, ready for steps."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import inf

from core.config import EngineConfig
from core.executor import buckets, memory, microbatches
from core.executor.cache_sizes import Cost, size_cache
from core.executor.distributed_worker import DistributedWorker, total_footprint
from core.executor.factory import open_worker
from core.executor.hosted_model import Draft, HostedModel, draft_settings, dummy_plan, warm_up
from core.executor.latest_weights import Changes
from core.executor.negotiate import check_graph, check_split, resolve_settings
from core.executor.optional_methods import (
    can_redraw,
    load_graph,
    redraw,
    size_groups,
    update_weights,
)
from core.executor.quantization import report_expanded
from core.executor.tower import MOST_WARMED_ROWS, Tower, encode, tower_config, tower_settings
from core.executor.workers import DRAFT, MODEL, TOWER, Workers
from core.graph.nodes import Graph
from core.plugin import Capabilities, Footprint, GroupSizes, LookaheadAttention, Settings, Worker
from core.plugin.step import Floats, Ints, Shape, StepPlan, StepResult

log = logging.getLogger(__name__)


class ModelRunner:
    """A worker's lifecycle: resolve settings, load, size the KV cache, warm up, step, close.

    Args:
        groups: Fixes the pools beside the full layers', which memory otherwise decides.
        new_worker: Makes another worker like `worker`: for a draft model or a tower, and to load
            again. By default it is the one that `config` asks for.
        logits_only: The promise of `Settings.logits_only`.
    """

    def __init__(
        self,
        worker: Worker,
        graph: Graph,
        config: EngineConfig,
        context: int,
        groups: GroupSizes | None = None,
        *,
        draft: Draft | None = None,
        tower: Tower | None = None,
        new_worker: Callable[[], Worker] | None = None,
        logits_only: bool = False,
    ) -> None:
        self.compilations = 0
        """How many graphs have been compiled since warm-up."""
        self.asleep = False
        self._loaded = True
        """False while the workers are closed. Unless asleep, the next step loads new ones."""
        self._workers = Workers(worker, new_worker or (lambda: open_worker(config)[1]))
        self.close = weakref.finalize(self, self._workers.close)
        self._stages = config.pipeline_parallel_size if self._distributed else 1
        self._whole_sequences = graph.is_encoder or any(
            isinstance(node.op, LookaheadAttention) for node in graph.body
        )
        if graph.is_encoder:  # It has no cache to size.
            config = config.model_copy(update={"num_gpu_blocks_override": None})
        self._config = config
        try:
            shards = self._prepare(graph, context, draft, tower, logits_only)
            pools = self._check_memory(shards)
            each = self._load({name: model.graph for name, model in self._models.items()})
            self.footprint = total_footprint(each)
            self.capabilities = worker.capabilities()  # Loading may have rejected some kernels.
            self.redraws = self.overlaps and can_redraw(worker)
            costs = [
                Cost(
                    total_footprint([each[rank] for rank in pool.ranks]),
                    sum(shards[rank].state_bytes for rank in pool.ranks),
                )
                for pool in pools
            ]
            self.cache_sizes = size_cache(config, self.settings, pools, costs)
            self.blocks, self.groups = self.cache_sizes.full.size, groups or self.cache_sizes.groups
            self._start()
        except BaseException:
            self.close()
            raise
        cache = "no KV cache" if graph.is_encoder else f"a KV cache of {self.capacity} tokens"
        log.info(
            "Running on %s (%s) in %s, with %s",
            *(config.device, self.capabilities.description, self.settings.dtype, cache),
        )

    @property
    def worker(self) -> Worker:
        """The model's own worker. It is another one after each sleep."""
        return self._workers[MODEL]

    @property
    def capacity(self) -> int:
        """Tokens that the KV cache holds."""
        return self.blocks * self.settings.block_size

    @property
    def overlaps(self) -> bool:
        return self.capabilities.overlaps

    @property
    def draft_overlaps(self) -> bool:
        return self._models[DRAFT].capabilities.overlaps

    def splits(self, plan: StepPlan) -> bool:
        """Whether the step reads more blocks than any bucket holds, so that only `run` takes it."""
        return len(buckets.bounds(plan.batch, self.settings.shapes)) > 2

    def run(self, plan: StepPlan) -> StepResult:
        shapes = self.settings.shapes
        if self._stages > 1:
            min_tokens = self.capabilities.min_microbatch_tokens
            parts = microbatches.cut(plan, self._stages, min_tokens, shapes, self._whole_sequences)
            parts = [each for part in parts for each in microbatches.fit(part, shapes)]
            in_flight = [self.begin(part) for part in parts]
            results = [collect() for collect in in_flight]
        else:
            results = [self.begin(part)() for part in microbatches.fit(plan, shapes)]
        return microbatches.join(plan, results) if len(results) > 1 else results[0]

    def begin(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Start a step, and return a function that waits for its result."""
        return self._begin(MODEL, buckets.pad_to_bucket(plan, self.settings.shapes))

    def redraw(self, plan: StepPlan) -> Callable[[], StepResult]:
        """If it `redraws`: replace the draws of the step begun last by those of `plan`."""
        padded = buckets.pad_to_bucket(plan, self.settings.shapes)
        return self._counting(redraw(self.worker, padded), padded.batch.shape)

    def begin_draft(self, plan: StepPlan) -> Callable[[], StepResult]:
        return self._begin(DRAFT, buckets.pad_to_bucket(plan, self.settings.shapes))

    def encode(self, inputs: Mapping[str, Floats], starts: Ints, rows: Ints) -> Floats:
        """Run one tile through the tower, and return its output at `rows`."""
        settings = self._models[TOWER].settings
        return encode(lambda plan: self._begin(TOWER, plan)(), settings, inputs, starts, rows)

    def check(self) -> None:
        """Raises `BackendError` if a rank has been lost. Call it while no step is running."""
        if self._loaded and self._distributed:
            self._distributed.check()

    def replace_weights(self, changes: Changes) -> bool:
        """Give new values to weights of the graphs that this runner was made with; ignore others.

        Returns whether the KV cache still has its contents. It does not if the workers had to load
        again. After an error the old values hold, and the cache may be lost too.
        """
        weights = {name: model.weights for name, model in self._models.items()}
        for old, new in changes.items():
            if new.shape != old.shape:
                raise ValueError(f"{old} cannot take values of the shape {new.shape}")
        before = {name: each.updated for name, each in weights.items()}
        touched = False
        try:
            for each in weights.values():
                each.update(changes)
            if self.asleep:
                return False
            for each in weights.values():
                each.check_neighbours(changes)
            formed = {n: each.for_worker(changes, before[n]) for n, each in weights.items()}
            if self._loaded and self.updates_in_place and None not in formed.values():
                touched = True
                if all(update_weights(self._workers[n], own) for n, own in formed.items() if own):
                    return True
            self._check_files()
            touched = True
            self._reload()
        except BaseException:
            for name, each in weights.items():
                each.updated = before[name]
            if touched:
                self._unload()
            raise
        return False

    def sleep(self) -> None:
        """Give back all the memory of the weights and the KV cache."""
        if not self.asleep:
            self._check_files()  # Or there would be no way to wake.
            self.asleep = True
            self._unload()

    def wake_up(self) -> None:
        """Load the latest weights, with an empty cache of the same size, or stay asleep."""
        if self.asleep:
            self._reload()
            self.asleep = False

    @property
    def _distributed(self) -> DistributedWorker | None:
        return self.worker if isinstance(self.worker, DistributedWorker) else None

    def _shard(self, graph: Graph) -> list[Graph]:
        return self._distributed.shard_graph(graph) if self._distributed else [graph]

    def _prepare(
        self,
        graph: Graph,
        context: int,
        draft: Draft | None,
        tower: Tower | None,
        logits_only: bool,
    ) -> list[Graph]:
        """Settle what each worker will load, and return the model's shards."""
        config = self._config
        # Unless the worker may change the graph, refuse a bad split before any rank starts.
        shards = [] if any(node.op.decompose for node in graph.nodes) else self._shard(graph)
        offered = self.worker.capabilities()

        def resolve(lowered: Graph) -> Settings:
            settings = resolve_settings(config, lowered, context, offered)
            return replace(settings, logits_only=logits_only)

        main = HostedModel(graph, offered, config, resolve)
        self.settings, self._models = main.settings, {MODEL: main}
        if draft:
            own = config.model_copy(update={"quantization": draft.quantization})
            theirs = self._workers[DRAFT].capabilities()
            settings = draft_settings(main.settings, theirs, own)
            self._models[DRAFT] = HostedModel(draft.graph, theirs, own, lambda _: settings)
        if tower:
            theirs = self._workers[TOWER].capabilities()
            dtype, block_size = main.settings.dtype, main.settings.block_size
            limits = tower_settings(tower, theirs, dtype, block_size, config.enforce_eager)
            hosted = HostedModel(tower.graph, theirs, tower_config(config), lambda _: limits)
            self._models[TOWER] = hosted
        shards = shards if shards and main.graph is graph else self._shard(main.graph)
        if len(shards) > 1:
            check_split(shards, offered, config)
        for model in self._models.values():
            graphs = shards if model is main else [model.graph]
            report_expanded(graphs, model.settings, model.capabilities, model.config)
            for each in graphs:
                check_graph(each, model.capabilities, config.device)
        return shards

    def _check_memory(self, shards: list[Graph]) -> list[memory.Pool]:
        config, (main, *others) = self._config, self._models.values()
        if self._distributed:
            pools = self._distributed.pools()
        else:
            pools = [memory.Pool(self.worker.memory(), replicas=config.data_parallel_size)]
        for pool in pools:
            beside = [(model.graph, model.settings) for model in others if 0 in pool.ranks]
            memory.check_weights_fit(config, shards, main.settings, main.capabilities, pool, beside)
        return pools

    def _load(self, graphs: Mapping[str, Graph]) -> list[Footprint]:
        """Returns each rank's footprint, with the draft model and the tower in the first."""
        main, *others = (
            load_graph(self._workers[name], graphs[name], model.settings)
            for name, model in self._models.items()
        )
        first, *rest = self._distributed.footprints if self._distributed else [main]
        each = [total_footprint([first, *others]), *rest]
        # Two models that share block ids may differ in their windows, so neither frees blocks.
        return [replace(one, windows={}) for one in each] if DRAFT in self._models else each

    def _start(self) -> None:
        workers = {name: self._workers[name] for name in self._models}
        for name, worker in workers.items():
            size_groups(worker, self.groups if name == MODEL else GroupSizes())
            worker.start(2 if name == TOWER else self.blocks + 1)
        self.updates_in_place = all(update_weights(worker, {}) for worker in workers.values())
        """Whether `replace_weights` keeps the cache, if each new value has the old one's form."""
        for name, worker in workers.items():
            warm_up(worker, self._models[name].settings, MOST_WARMED_ROWS if name == TOWER else inf)
        if self._distributed and not self.settings.shapes:  # Exercise every collective once.
            self.worker.step(dummy_plan(self.settings.block_size))()

    def _check_files(self) -> None:
        for model in self._models.values():
            model.weights.check_files()

    def _unload(self) -> None:
        self._loaded = False
        self._workers.discard()
        for model in self._models.values():
            model.weights.unloaded()
        memory.return_to_system()

    def _reload(self) -> None:
        if not self.close.alive:
            raise RuntimeError("This model has been closed; make a new engine")
        self._check_files()
        self._unload()
        try:
            graphs = {name: model.weights.graph_to_load() for name, model in self._models.items()}
            for name in graphs:
                self._workers[name].capabilities()  # A worker may count on the order of calls.
            self._check_memory(self._shard(graphs[MODEL]))
            self._load(graphs)
            self._check_files()
            self._start()
        except BaseException:
            self._unload()
            raise
        self._loaded = True

    def _begin(self, name: str, plan: StepPlan) -> Callable[[], StepResult]:
        if not self._loaded:
            if self.asleep:
                raise RuntimeError("The model is asleep; call wake_up() first")
            self._reload()
        return self._counting(self._workers[name].step(plan), plan.batch.shape)

    def _counting(
        self, collect: Callable[[], StepResult], shape: Shape | None
    ) -> Callable[[], StepResult]:
        def collect_and_count() -> StepResult:
            result = collect()
            if result.compilations:
                self._note_compilations(result.compilations, shape)
            return result

        return collect_and_count

    def _note_compilations(self, count: int, shape: Shape | None) -> None:
        if not self.compilations:
            log.warning(
                "A step of %s had to be compiled after warm-up, which stalls every request; "
                "the server counts these in core:compilations_total",
                shape or "no fixed shape",
            )
        self.compilations += count


def allows_mixed_batches(capabilities: Capabilities) -> bool:
    """Whether a step may hold several prefills, or prefills together with decodes."""
    return capabilities.mixed_batches and (
        capabilities.buckets is None or capabilities.buckets.decode_only
    )
