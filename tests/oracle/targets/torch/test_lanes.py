import random
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from oracle.targets.models import Models
from oracle.targets.torch.lanes import Lanes, deal
from oracle.targets.torch.prefill import Segment, are_independent
from oracle.types.settings import ModelSettings
from tests.oracle.targets.torch.branching import largest_gap
from tests.support.models import save_tiny_model

HALVES = [slice(0, 100), slice(100, 200)]


def test_only_many_rows_in_even_shares_are_dealt_out():
    assert deal([1] * 200, 2) == HALVES
    assert len(deal([1] * 20, 2)) == 1
    assert len(deal([300] + [1] * 200, 2)) == 1


def test_a_lane_may_not_read_a_prompt_that_another_is_computing():
    first, child, sibling = (Segment(array("q", path), (7,)) for path in ([0, 1], [0, 1, 2], [0, 3]))
    assert are_independent([[first], [sibling]]) and are_independent([[first, child], [sibling]])
    assert not are_independent([[first], [sibling, child]])


def test_a_lane_has_one_thread_and_all_others_keep_theirs(two_threads):
    assert Lanes().map(lambda _: torch.get_num_threads(), HALVES) == [1, 1]
    with ThreadPoolExecutor() as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 2


def test_a_failure_is_raised_only_when_every_lane_has_stopped():
    finished, lanes = [], Lanes()

    def work(share):
        if share.start == 0:
            raise MemoryError
        time.sleep(0.05)
        finished.append(share)

    with pytest.raises(MemoryError):
        lanes.map(work, HALVES)
    assert finished == HALVES[1:]


@pytest.mark.parametrize("family", ["llama", pytest.param("gemma2", marks=pytest.mark.slow)])
def test_lanes_match_the_plain_pass(tmp_path, family, two_threads, monkeypatch):
    name, threads = save_tiny_model(tmp_path, family), set()
    engine = Models().engine(ModelSettings(model=name, device="cpu"))
    engine._model.get_input_embeddings().register_forward_pre_hook(lambda *_: threads.add(threading.current_thread()))
    monkeypatch.setattr("oracle.targets.torch.lanes._LEAST_ROWS", 1)
    prompts = [tuple(range(first, first + 5)) for first in (2, 12, 22, 32)]
    assert largest_gap(engine, name, prompts, 4, random.Random(0), 250) < 2e-4
    assert len(threads - {threading.current_thread()}) == 2
