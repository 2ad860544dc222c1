"""The executor "ray": Ray places the ranks and limits their lifetime. Steps bypass it."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from core.config import EngineConfig
from core.errors import BackendError
from core.executor.discovery import DeviceUnavailable, Plugin, first_usable
from core.executor.distributed.ray.actor import Placement, RankActor, versions_of
from core.executor.distributed.ray.remote_rank import RemoteRankProcess
from core.executor.distributed.ray.session import ray_session
from core.executor.distributed.worker_group import RankHandle, WorkerGroup
from core.plugin import Backend, Rank

PLACEMENT_SECONDS = 30.0
"""How long to wait for resources that others are using."""
ACTOR_SECONDS = 120.0


def open_group(config: EngineConfig, replica: int) -> tuple[str, WorkerGroup]:
    with ExitStack() as held:

        def attempt(plugin: Plugin, backend: Backend) -> list[RankHandle]:
            with ExitStack() as reserved:
                handles = _reserve(config, replica, plugin, backend, reserved)
                held.push(reserved.pop_all())
            return handles

        held.enter_context(ray_session(config))
        device, handles = first_usable(config.device, attempt)
        return device, WorkerGroup(config, device, lambda: handles, held.pop_all().close)


def _reserve(
    config: EngineConfig, replica: int, plugin: Plugin, backend: Backend, reserved: ExitStack
) -> list[RankHandle]:
    resource = backend.ray_resource
    actors = _place(config, plugin, resource, reserved)
    capacity = _host_capacity(resource)  # Only now, since a node may have joined meanwhile.
    placements = _open(actors, plugin, capacity)
    placed = []
    for actor, placement in zip(actors, placements, strict=True):
        actor.serve.remote()
        process = RemoteRankProcess(placement.control, placement.link)
        reserved.callback(process.stop, 0)
        placed.append((placement, process))

    # A stage's ranks talk the most, so neighbours share a host; the fullest hosts come first.
    counts = collections.Counter(placement.address for placement in placements)
    placed.sort(key=lambda pair: (-counts[pair[0].address], pair[0].address))
    placements, processes = zip(*placed, strict=True)
    rendezvous = processes[0].rendezvous(placements[0].address if len(counts) > 1 else None)
    ranks = _assign_ranks(placements, capacity, config, replica, rendezvous)
    return [
        RankHandle(rank, process.link, process, placement.address)
        for rank, placement, process in zip(ranks, placements, processes, strict=True)
    ]


def _place(config: EngineConfig, plugin: Plugin, resource: str, reserved: ExitStack) -> list[Any]:
    """Start an actor for each rank, in a new placement group."""
    capacities = [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]
    width, stages = config.tensor_parallel_size, config.pipeline_parallel_size
    size, total = width * stages, sum(capacities)
    if not total:
        raise DeviceUnavailable(
            f"{plugin} needs the Ray resource {resource!r}, which no node of the cluster has; "
            "add such a node, or declare it with `ray start --resources`"
        )
    need = f"{size} ranks need {size} of the Ray resource {resource!r}"
    if total < size:
        raise ValueError(
            f"{need}, but the cluster has {total}; add nodes, or lower tensor_parallel_size or "
            "pipeline_parallel_size"
        )
    per_bundle = width if sum(each // width for each in capacities) >= stages else 1
    group = ray.util.placement_group([{resource: per_bundle}] * (size // per_bundle), "PACK")
    reserved.callback(_remove, group, ray.get_runtime_context().get_job_id())
    if not group.wait(PLACEMENT_SECONDS):
        raise ValueError(
            f"{need}, {per_bundle} to a node, but Ray found no room in {PLACEMENT_SECONDS:g} "
            f"s: {ray.available_resources().get(resource, 0):g} of the cluster's {total} are free. "
            "Add nodes, stop other work, or lower data_parallel_size; see `ray status`"
        )
    amounts = {
        "num_cpus": int(resource == "CPU"),
        "num_gpus": int(resource == "GPU"),
        "resources": {} if resource in ("CPU", "GPU") else {resource: 1},
    }
    within = functools.partial(PlacementGroupSchedulingStrategy, group)
    actor_class: Any = ray.remote(RankActor)
    return [
        actor_class.options(scheduling_strategy=within(index // per_bundle), **amounts).remote()
        for index in range(size)
    ]


def _remove(group: Any, job: str) -> None:
    """Remove a placement group and its actors, unless the user has already shut Ray down."""
    if ray.is_initialized() and ray.get_runtime_context().get_job_id() == job:
        ray.util.remove_placement_group(group)


def _host_capacity(resource: str) -> dict[str, int]:
    """For each node, how many ranks its host can hold. A host may run several nodes."""
    nodes = ray.nodes()
    hosts: collections.Counter[str] = collections.Counter()
    for node in nodes:
        if node["Alive"]:
            hosts[node["NodeManagerAddress"]] += int(node["Resources"].get(resource, 0))
    return {node["NodeID"]: hosts[node["NodeManagerAddress"]] for node in nodes}


def _open(actors: list[Any], plugin: Plugin, capacity: dict[str, int]) -> Sequence[Placement]:
    versions = versions_of(plugin.distribution)
    calls = [actor.open.remote(plugin.name, versions, capacity) for actor in actors]
    try:
        placements: list[Any] = ray.get(calls, timeout=ACTOR_SECONDS)
    except ray.exceptions.RayError as error:
        raise BackendError(
            f"Ray could not start a rank's actor; check that every node has {versions}, "
            f"and the driver's Python. Ray said: {error}"
        ) from error
    for placement in placements:
        if isinstance(placement, BackendError):
            raise placement
    return placements


def _assign_ranks(
    placements: Sequence[Placement],
    capacity: dict[str, int],
    config: EngineConfig,
    replica: int,
    rendezvous: str,
) -> Iterator[Rank]:
    hosts = tuple(placement.address for placement in placements)
    for index, placement in enumerate(placements):
        neighbours = [other for other in placements if other.address == placement.address]
        devices = tuple(device for other in neighbours for device in other.devices)
        count, place = len(neighbours), neighbours.index(placement)
        if placement.slot is not None:
            count, place = capacity[placement.node], placement.slot
        elif not devices and capacity[placement.node] > count:
            # Ray does not say which cores it reserved, so leave a share for each other replica.
            count, place = config.data_parallel_size * count, replica * count + place
        yield Rank(
            index=index,
            size=len(placements),
            stages=config.pipeline_parallel_size,
            rendezvous=rendezvous,
            hosts=hosts if len(set(hosts)) > 1 else (),
            local_index=place,
            local_size=count,
            devices=devices,
        )
