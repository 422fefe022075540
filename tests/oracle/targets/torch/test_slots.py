import random

from oracle.targets.torch.slots import SlotIndex


def test_sequences_that_start_alike_share_slots():
    index = SlotIndex(20)
    index.start_batch()
    first, second = index.claim((1, 2, 3), (7,)), index.claim((1, 2, 4), ())
    assert (first.tokens, second.tokens) == ((1, 2, 3, 7), (4,)) and (second.path[:2] == first.path[:2]).all()


def test_releasing_a_reply_leaves_a_longer_prompt_whole():
    index = SlotIndex(20)
    index.start_batch()
    index.claim((1, 2), (3, 4))
    index.claim((1, 2, 3, 4), ())
    index.release((1, 2))
    index.start_batch()
    assert len(index) == 4
    assert index.claim((1, 2, 3, 4), (5,)).tokens == (5,)


def test_a_prompt_that_comes_back_is_not_computed_again_while_there_is_room():
    index, computed = SlotIndex(10_000), []
    for case in [*range(50), 0]:
        index.start_batch()
        computed.append(len(index.claim(prompt := (case, 2, 3, 4), ()).tokens))
        index.release(prompt)
    assert computed == [4] * 50 + [1]


def test_finished_prompts_do_not_pile_up(monkeypatch):
    monkeypatch.setattr("oracle.targets.torch.slots._SLOTS_KEPT", 10)
    index = SlotIndex(10_000)
    for case in range(200):
        index.start_batch()
        prompt = (1, 2, 3, case, 5)
        assert len(index.claim(prompt, (6,)).tokens) == (3 if case else 6)
        index.release(prompt)
    assert len(index) < 30


def test_a_slot_always_holds_what_its_path_says_through_evictions():
    rng, index, contents, refused = random.Random(0), SlotIndex(24), {}, 0
    for _ in range(500):
        index.start_batch()
        batch = []
        for _ in range(rng.randint(1, 6)):
            prompt, prefix = (tuple(rng.choices(range(2), k=rng.randint(least, 6))) for least in (1, 0))
            if segment := index.claim(prompt, prefix):
                whole = prompt + prefix
                contents |= {segment.path[n]: whole[: n + 1] for n in range(segment.start, len(whole))}
                batch.append((segment.path, whole))
            refused += segment is None
        assert all(contents[slot] == whole[: n + 1] for path, whole in batch for n, slot in enumerate(path))
        assert len(index) <= 24
        if rng.random() < 0.3:
            index.release(prompt)
    assert refused
