"""Works out how many workers a Ray cluster gets, and what each of them reserves."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from amis.config.settings import ScoreSettings
from oracle.types.errors import InputError


class Placement(NamedTuple):
    workers: int
    cpus: float
    """Ray also sets a worker's number of threads by this."""
    gpus: float


def place(nodes: Iterable[Mapping[str, Any]], settings: ScoreSettings) -> Placement:
    """`nodes` is Ray's list, which also has the nodes that have died."""
    alive = [(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0)) for node in nodes if node["Alive"]]
    cards = sum(on_node for _, on_node in alive)
    gpus = min(cards, 1) if settings.gpus_per_worker is None else settings.gpus_per_worker
    if gpus > 1 and gpus % 1:
        raise InputError("gpus_per_worker: give a whole number of GPUs, or a share of one")
    if gpus:
        # A worker cannot span two nodes, and a share of a GPU cannot span two cards.
        room = [(cpus, int(own // gpus if gpus >= 1 else own * math.floor(1 / gpus))) for cpus, own in alive]
        fitting = sum(workers for _, workers in room)
        if (count := settings.workers or max(fitting, 1)) > fitting:
            raise InputError(f"Ray's {cards:g} GPUs have room for {fitting} workers with {gpus:g} each, not {count}")
        shares = [cpus / min(workers, count) for cpus, workers in room if workers]
    else:
        hosts = [cpus for cpus, _ in alive if cpus]
        count = settings.workers or max(len(hosts), 1)
        shares = [cpus / math.ceil(count / len(hosts)) for cpus in hosts]
    # The smallest share decides, so that every worker fits. Ray takes a fraction only below one CPU.
    share = min(shares, default=0)
    return Placement(count, math.floor(share) if share >= 1 else math.floor(share * 100) / 100, gpus)
