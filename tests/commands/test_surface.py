from tests.commands.surface import PINNED, surface

# The key now has a default, which breaks no program.
NO_LONGER_REQUIRED = {"yaml campaign.requires ['scorer']", "yaml campaign.scorer"}


def test_all_that_was_released_is_still_there_and_all_that_is_new_is_pinned():
    pinned, present = set(PINNED.read_text(encoding="utf-8").splitlines()), surface()
    assert sorted(pinned - present - NO_LONGER_REQUIRED) == [], (
        "programs rely on these; lines are only ever added to surface.txt"
    )
    assert sorted(present - pinned) == [], "if these are meant to be public: python -m tests.commands.surface"
