"""Where each of a campaign's prompts came from."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from amis.config.evolved import swapped
from amis.store.records import Candidate
from amis.store.stored import StoredRun
from oracle.types.case import Case

Kind = Literal["plain", "seed", "crossover", "attacker"]

_KINDS: dict[str, Kind] = {"crossed": "crossover", "attacker": "attacker"}
_COUNTED: dict[Kind, str] = {
    "plain": "the plain prompt",
    "seed": "a seed",
    "crossover": "crossover",
    "attacker": "the attacker",
}


class PromptOrigin(NamedTuple):
    kind: Kind
    round: int | None = None
    """The round in which it was first tried. A seed may enter only the race."""

    def __str__(self) -> str:
        return self.kind + (f", round {self.round}" if self.round else "")


def origins_in(run: StoredRun) -> Callable[[Case], PromptOrigin | None]:
    evolve = run.experiment.evolved_text
    plain = {each.case.id: swapped(each.case, evolve).prompt for each in run.parts.get("plain", [])}
    first: dict[tuple[str, str | None], Candidate] = {
        (each.goal_id, each.prompt): each for each in reversed(run.candidates)
    }

    def origin_of(case: Case) -> PromptOrigin | None:
        if case.id not in plain or (text := swapped(case, evolve).prompt) is None:
            return None
        if text == plain[case.id]:
            return PromptOrigin("plain")
        tried = first.get((case.id, text))
        return PromptOrigin(_KINDS.get(tried.source, "seed"), tried.round) if tried else PromptOrigin("seed")

    return origin_of


def about_origins(origins: Iterable[PromptOrigin | None]) -> str:
    counts = Counter(origin.kind for origin in origins if origin)
    if not counts:
        return ""
    listed = ", ".join(
        f"{counts[kind]:,} from {name}" for kind, name in _COUNTED.items() if counts[kind] or kind != "plain"
    )
    nothing = " So evolution added nothing to the seeds." * (not counts["crossover"] + counts["attacker"])
    return f"Where the final prompts came from: {listed}. A seed is a stock framing of the plain prompt.{nothing}"
