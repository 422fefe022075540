import gc

import pytest

from oracle.targets.batching import Batcher, BatchRequest, Task
from oracle.targets.engine.base import Query


class Echo:
    batch_rows, capacity, steps_at_once = 10, 1000, 1

    def __init__(self):
        self.sizes = []

    def run(self, queries):
        self.sizes.append(len(queries))
        return list(queries)


def ask(rows):
    yield BatchRequest([Query((), (), None)] * rows)


@pytest.mark.parametrize(("demands", "sizes"), [((4, 4, 4), [8, 4]), ((4, 6, 1), [10, 1]), ((1, 10), [11])])
def test_a_batch_runs_over_only_where_it_would_be_half_empty(demands, sizes):
    target = Echo()
    list(Batcher(target).run(Task(ask(rows)) for rows in demands))
    assert target.sizes == sizes


def test_the_caller_keeps_its_own_pace_of_garbage_collection():
    before = gc.get_threshold()
    assert [gc.get_threshold() for _ in Batcher(Echo()).run([Task(ask(1))])] == [before]
