"""Starts or joins a Ray cluster, and places the workers on it."""

import logging
import socket
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import GetTimeoutError, RayActorError

from amis.config.settings import ScoreSettings
from amis.workers.actor import Worker
from amis.workers.placement import place
from oracle.types.errors import InputError, RunError, one_line

_CONNECT_SECONDS, _START_SECONDS = 10, 300


def _require_listener(address: str) -> None:
    """Ray itself would go on trying a wrong address for many minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        socket.create_connection((parts.hostname, parts.port or 0), timeout=_CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise InputError(f"ray_address {address}: no cluster answers at this HOST:PORT: {one_line(error)}") from None


def start_actors(settings: ScoreSettings) -> list[Any]:
    if settings.ray_address:
        _require_listener(settings.ray_address)
    local = {} if settings.ray_address else {"include_dashboard": False}
    try:
        ray.init(settings.ray_address or "local", log_to_driver=False, logging_level=logging.ERROR, **local)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise RunError(f"Ray did not start: {one_line(error)}") from None

    count, cpus, gpus = place(ray.nodes(), settings)
    actors = [ray.remote(Worker).options(num_cpus=cpus, num_gpus=gpus).remote() for _ in range(count)]
    try:
        ray.get([actor.keep_only.remote([]) for actor in actors], timeout=_START_SECONDS)
    except (GetTimeoutError, RayActorError) as error:
        raise RunError(
            f"the {count} workers did not start; are the cluster's resources free? {one_line(error)}"
        ) from None
    return actors
