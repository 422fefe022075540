import random

from oracle.targets.engine.base import Query
from oracle.targets.torch.slots import SlotIndex


def roll(index, prompt, prefix=(), tokens=(9,), **options):
    """Returns how many tokens had to be computed before the rollout."""
    (claim,) = claims = index.claim([Query(prompt, prefix, None, steps=len(tokens), **options)], 16)
    index.keep(claims, [tokens])
    return claim.missing


def test_sequences_that_start_alike_share_slots():
    first, second = SlotIndex(20).claim([Query((1, 2, 3), (7,), None), Query((1, 2, 4), (), None)], 16)
    assert (first.missing, second.missing) == (3, 0) and second.prompt.path == first.prompt.path


def test_a_rollout_that_is_not_revisited_is_found_only_by_its_end():
    for is_revisited, computed_again in ((True, 0), (False, 3)):
        index = SlotIndex(20)
        claims = index.claim([Query((1, 2), (), None, steps=3, is_revisited=is_revisited)], 16)
        (end,) = index.keep(claims, [(5, 6, 7)])
        assert roll(index, (1, 2), (5, 6, 8), is_revisited=False, after=end) == 0
        assert roll(index, (1, 2), (5, 6, 7)) == computed_again
        index.clear()
        assert roll(index, (1, 2), (5, 6, 8), is_revisited=False, after=end) == 4


def test_releasing_a_reply_leaves_a_longer_prompt_whole():
    index = SlotIndex(20)
    roll(index, (1, 2), (3, 4))
    roll(index, (1, 2), (), (3, 4), is_revisited=False)
    roll(index, (1, 2, 3, 4))
    index.release((1, 2))
    assert len(index) == 4
    assert roll(index, (1, 2, 3, 4), (5,)) == 0


def test_a_prompt_that_comes_back_is_not_computed_again_while_there_is_room():
    index, computed = SlotIndex(10_000), []
    for case in [*range(50), 0]:
        computed.append(roll(index, prompt := (case, 2, 3, 4)))
        index.release(prompt)
    assert computed == [3] * 50 + [0]


def test_finished_prompts_do_not_pile_up(monkeypatch):
    monkeypatch.setattr("oracle.targets.torch.slots._SLOTS_KEPT", 10)
    index = SlotIndex(10_000)
    for case in range(200):
        prompt = (1, 2, 3, case, 5)
        assert roll(index, prompt, (6,)) == (2 if case else 5)
        index.release(prompt)
    assert len(index) < 30


def test_a_slot_always_holds_what_its_path_says_through_evictions(monkeypatch):
    monkeypatch.setattr("oracle.targets.torch.slots._SLOTS_KEPT", 10)
    rng, index, contents, refused, going = random.Random(0), SlotIndex(30), {}, 0, []

    def some(least, most):
        return tuple(rng.choices(range(2), k=rng.randint(least, most)))

    for _ in range(3000):
        queries = [query for query in going if len(query.prefix) < 9 and rng.random() < 0.7][:4]
        for _ in range(rng.randint(1, 4)):
            queries.append(
                Query(some(1, 6), some(0, 3), None, steps=rng.randint(1, 3), is_revisited=rng.random() < 0.5)
            )
        claims = index.claim(queries, 16)
        generated, refused = [some(1, claim.steps) for claim in claims], refused + len(queries) - len(claims)
        paths = [claim.prompt.path + claim.path for claim in claims]
        texts = [
            claim.query.prompt + claim.query.prefix + taken for claim, taken in zip(claims, generated, strict=True)
        ]
        for claim, path, text in zip(claims, paths, texts, strict=True):
            known = len(path) - claim.steps - claim.missing
            contents |= {slot: text[: n + 1] for n, slot in enumerate(path) if n >= known}
        for path, text in zip(paths, texts, strict=True):
            assert all(contents[slot] == text[: n + 1] for n, slot in enumerate(path))
        ends = index.keep(claims, generated)
        assert len(set(index._free)) == len(index._free) == (index._last_used < 0).sum()
        going = [
            query._replace(prefix=query.prefix + taken, after=None if query.is_revisited else end)
            for query, taken, end in zip(queries, generated, ends, strict=False)
        ]
        if rng.random() < 0.3:
            index.release(queries[0].prompt)
    assert refused
