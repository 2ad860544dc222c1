"""The executor "ray": Ray places the ranks and bounds their lives, and carries no step."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from core.config import EngineConfig
from core.errors import BackendError
from core.executor.discovery import DeviceUnavailable, Plugin, first_usable
from core.executor.distributed.ray.actor import Agent, Site, versions_of
from core.executor.distributed.ray.remote_rank import RemoteRankProcess
from core.executor.distributed.ray.session import ray_session
from core.executor.distributed.worker_group import RankHandle, WorkerGroup
from core.plugin import Backend, Rank

PLACEMENT_SECONDS = 30.0
"""How long to wait for resources that others are using."""
AGENT_SECONDS = 120.0


def open_group(config: EngineConfig, replica: int) -> tuple[str, WorkerGroup]:
    with contextlib.ExitStack() as held:

        def attempt(plugin: Plugin, backend: Backend) -> list[RankHandle]:
            with contextlib.ExitStack() as reserved:
                handles = _reserve(config, replica, plugin, backend, reserved)
                held.push(reserved.pop_all())
            return handles

        held.enter_context(ray_session(config))
        device, handles = first_usable(config.device, attempt)
        return device, WorkerGroup(config, device, lambda: handles, held.pop_all().close)


def _reserve(
    config: EngineConfig,
    replica: int,
    plugin: Plugin,
    backend: Backend,
    reserved: contextlib.ExitStack,
) -> list[RankHandle]:
    resource = backend.ray_resource
    capacities = [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]
    agents = _place(config, plugin, resource, capacities, reserved)
    room = _room(resource)  # Only now, since a node may have joined meanwhile.
    sites = _open(agents, plugin, room)
    rank_processes = []
    for agent, site in zip(agents, sites, strict=True):
        agent.serve.remote()
        rank_processes.append(RemoteRankProcess(site.control, site.link))
        reserved.callback(rank_processes[-1].stop, 0)

    # A stage's ranks talk the most, so neighbours share a host; the fullest hosts come first.
    counts = collections.Counter(site.address for site in sites)
    placed = sorted(
        zip(sites, rank_processes, strict=True), key=lambda p: (-counts[p[0].address], p[0].address)
    )
    sites, rank_processes = (
        [site for site, _ in placed],
        [rank_process for _, rank_process in placed],
    )
    rendezvous = rank_processes[0].rendezvous(sites[0].address if len(counts) > 1 else None)
    ranks = ranks_at(sites, room, config, replica, rendezvous)
    return [
        RankHandle(rank, rank_process.link, rank_process, site.address)
        for rank, rank_process, site in zip(ranks, rank_processes, sites, strict=True)
    ]


def _place(
    config: EngineConfig,
    plugin: Plugin,
    resource: str,
    capacities: list[int],
    reserved: contextlib.ExitStack,
) -> list[Any]:
    """An agent for each rank, in a placement group of their own."""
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
    together = width if sum(each // width for each in capacities) >= stages else 1
    group = ray.util.placement_group([{resource: together}] * (size // together), "PACK")
    reserved.callback(_remove, group, ray.get_runtime_context().get_job_id())
    if not group.wait(PLACEMENT_SECONDS):
        raise ValueError(
            f"{need}, {together} to a node, and they were not to be had in {PLACEMENT_SECONDS:g} "
            f"s: {ray.available_resources().get(resource, 0):g} of the cluster's {total} are free. "
            "Add nodes, stop other work, or lower data_parallel_size; see `ray status`"
        )
    amounts = {
        "num_cpus": int(resource == "CPU"),
        "num_gpus": int(resource == "GPU"),
        "resources": {} if resource in ("CPU", "GPU") else {resource: 1},
    }
    within = functools.partial(PlacementGroupSchedulingStrategy, group)
    actor: Any = ray.remote(Agent)
    return [
        actor.options(scheduling_strategy=within(index // together), **amounts).remote()
        for index in range(size)
    ]


def _remove(group: Any, job: str) -> None:
    """It takes its actors with it. If the user has shut Ray down, it is gone already."""
    if ray.is_initialized() and ray.get_runtime_context().get_job_id() == job:
        ray.util.remove_placement_group(group)


def _room(resource: str) -> dict[str, int]:
    """By node, how many ranks its host could hold. A host may run several nodes."""
    nodes = ray.nodes()
    hosts: collections.Counter[str] = collections.Counter()
    for node in nodes:
        if node["Alive"]:
            hosts[node["NodeManagerAddress"]] += int(node["Resources"].get(resource, 0))
    return {node["NodeID"]: hosts[node["NodeManagerAddress"]] for node in nodes}


def _open(agents: list[Any], plugin: Plugin, room: dict[str, int]) -> list[Site]:
    versions = versions_of(plugin.distribution)
    calls = [agent.open.remote(plugin.name, versions, room) for agent in agents]
    try:
        sites: list[Any] = ray.get(calls, timeout=AGENT_SECONDS)
    except ray.exceptions.RayError as error:
        raise BackendError(
            f"Ray could not start a rank's actor; check that every node has {versions}, "
            f"and the driver's Python. Ray said: {error}"
        ) from error
    for site in sites:
        if isinstance(site, BackendError):
            raise site
    return sites


def ranks_at(
    sites: Sequence[Site],
    room: dict[str, int],
    config: EngineConfig,
    replica: int,
    rendezvous: str,
) -> list[Rank]:
    hosts = tuple(site.address for site in sites)
    ranks = []
    for index, site in enumerate(sites):
        neighbours = [other for other in sites if other.address == site.address]
        devices = tuple(device for other in neighbours for device in other.devices)
        count, place = len(neighbours), neighbours.index(site)
        if site.slot is not None:
            count, place = room[site.node], site.slot
        elif not devices and room[site.node] > count:
            # Ray does not say which cores it reserved, so leave a share for each other replica.
            count, place = config.data_parallel_size * count, replica * count + place
        ranks.append(
            Rank(
                index=index,
                size=len(sites),
                stages=config.pipeline_parallel_size,
                rendezvous=rendezvous,
                hosts=hosts if len(set(hosts)) > 1 else (),
                local_index=place,
                local_size=count,
                devices=devices,
            )
        )
    return ranks
