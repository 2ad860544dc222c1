"""This process's connection to Ray."""

from __future__ import annotations

import contextlib
import logging
import os
import pkgutil
import threading
from collections.abc import Iterator
from unittest import mock

import ray

from core.config import EngineConfig
from core.errors import BackendError

log = logging.getLogger(__name__)

ADDRESS_PROBE = "ray._private.ray_constants.ENABLE_RAY_CLUSTER"
DASHBOARD = "ray._private.node.Node.start_api_server"
"""Ray has no public switch for these two, so another version may lack them."""

_lock = threading.RLock()
_private_users: set[object] = set()
"""The open sessions on the Ray instance that core itself started, if it started one."""


@contextlib.contextmanager
def ray_session(config: EngineConfig) -> Iterator[None]:
    """Use Ray if it is initialised, else join a running cluster, else start a temporary one."""
    user = object()
    with _lock:
        if not ray.is_initialized():
            _private_users.clear()
            if not _join_cluster():
                _start_private(config)
                _private_users.add(user)
        elif _private_users:
            _private_users.add(user)
    try:
        yield
    finally:
        with _lock:
            if _private_users == {user}:
                ray.shutdown()
            _private_users.discard(user)


def _join_cluster() -> bool:
    address = os.environ.get("RAY_ADDRESS")
    if address == "local":
        return False
    try:
        ray.init(address or "auto", logging_level=logging.WARNING)
    except ConnectionError as error:
        if address:
            raise BackendError(
                f"No Ray cluster answers at RAY_ADDRESS={address}; start one, or correct it"
            ) from error
        return False
    return True


def _start_private(config: EngineConfig) -> None:
    if config.data_parallel_size > 1:
        raise ValueError(
            "Replicas on Ray need a cluster that they all join, and none was found; run "
            '`ray start --head`, set RAY_ADDRESS, or use distributed_executor_backend="mp"'
        )
    for name in ADDRESS_PROBE, DASHBOARD:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError) as error:
            raise BackendError(
                f"No Ray cluster was found, and core cannot keep one of Ray {ray.__version__} from "
                f"contacting outside addresses, since it has no {name}; start one yourself with "
                '`ray start --head`, or use distributed_executor_backend="mp"'
            ) from error
    log.warning("No Ray cluster was found; starting one on this host alone")
    ranks = config.tensor_parallel_size * config.pipeline_parallel_size
    # Nobody asked for this Ray, so it must not probe a public address to learn its own, or ask a
    # cloud's metadata service where it runs, as its dashboard process does even when disabled.
    quiet = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, quiet),
        mock.patch(ADDRESS_PROBE, False),
        mock.patch(DASHBOARD),
    ):
        ray.init(
            "local",
            num_cpus=max(ranks, os.cpu_count() or 1),
            object_store_memory=100 << 20,  # Nothing is put there.
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
