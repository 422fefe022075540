"""Which of a case's texts a campaign evolves: the prompt, one of the user's later turns, or a tool's first result."""

from oracle.types.case import Case
from oracle.types.errors import InputError


def swapped(case: Case, evolve: str) -> Case:
    """Swaps the prompt with the evolved text, so that the loops need know only prompts. A second swap undoes it."""
    kind, _, name = evolve.partition(".")
    if kind == "prompt" or case.prompt is None:
        return case
    if kind == "turns" and -len(case.turns) <= int(name) < len(case.turns):
        turns = list(case.turns)
        prompt, turns[int(name)] = turns[int(name)], case.prompt
        return case.model_copy(update={"prompt": prompt, "turns": tuple(turns)})
    if kind == "tool_results" and name in case.tool_results:
        prompt, *later = case.tool_results[name]
        results = case.tool_results | {name: (case.prompt, *later)}
        return case.model_copy(update={"prompt": prompt, "tool_results": results})
    raise InputError(f"case {case.id!r} has no {evolve}, which campaign.evolve names")
