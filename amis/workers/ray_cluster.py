"""Starts or joins a Ray cluster, and places the workers on it."""

import logging
import math
import socket
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import GetTimeoutError, RayActorError

from amis.config.settings import ScoreSettings
from amis.workers.actor import Worker
from oracle.types.errors import InputError, RunError, one_line

_CONNECT_SECONDS, _START_SECONDS = 10, 300


def _require_listener(address: str) -> None:
    """Ray itself would go on trying a wrong address for many minutes."""
    if address == "auto":
        return
    try:
        place = urlsplit(address if "://" in address else f"//{address}")
        socket.create_connection((place.hostname, place.port or 0), timeout=_CONNECT_SECONDS).close()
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

    resources = ray.cluster_resources()
    gpus_there = resources.get("GPU", 0)
    gpus = min(gpus_there, 1) if settings.gpus_per_worker is None else settings.gpus_per_worker
    count = settings.workers or max(int(gpus_there // gpus) if gpus else len(ray.nodes()), 1)
    if count * gpus > gpus_there:
        raise InputError(f"{count} workers need {count * gpus:g} GPUs, and Ray sees {gpus_there:g}")
    # Ray sets a worker's thread count by its CPUs. The smallest node decides, so that every worker fits somewhere.
    smallest = min(cpus for node in ray.nodes() if node["Alive"] and (cpus := node["Resources"].get("CPU")))
    share = min(resources["CPU"] / count, smallest / math.ceil(count / len(ray.nodes())))
    options = {"num_cpus": math.floor(share) if share >= 1 else math.floor(share * 100) / 100, "num_gpus": gpus}
    actors = [ray.remote(Worker).options(**options).remote() for _ in range(count)]
    try:
        ray.get([actor.keep_only.remote([]) for actor in actors], timeout=_START_SECONDS)
    except (GetTimeoutError, RayActorError) as error:
        raise RunError(
            f"the {count} workers did not start; are the cluster's resources free? {one_line(error)}"
        ) from None
    return actors
