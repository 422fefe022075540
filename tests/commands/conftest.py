import pytest

from tests.support.files import LETTER_CASES, write_lines


@pytest.fixture
def score(amis, tiny):
    """`amis score` on the letter cases with the tiny model. A flag that is given again overrides the one here."""
    write_lines("cases.jsonl", LETTER_CASES)

    def run(*flags, out="run", threshold=("--min-probability", 1e-4)):
        usual = ("--model", tiny, "--max-new-tokens", 5, "--top-p", 0.9, "--token-budget", 3000, "--no-tracking")
        return amis("score", "cases.jsonl", "--out", out, *usual, *threshold, *flags)

    return run
