"""What a case requires of its reply. The methods raise TooSlow if a pattern times out."""

from collections.abc import Iterator

from oracle.policies.rules.compiled import automata_of_word
from oracle.policies.rules.patterns import Pattern
from oracle.targets.replies.calls import read_calls, unescaped
from oracle.targets.replies.mentions import looks_like_a_call
from oracle.types.case import Case


def unmet_rules(case: Case, answer: str) -> Iterator[tuple[str, bool]]:
    """Yields each rule that a whole answer does not meet, and whether that is certain."""
    text = unescaped(answer, complete=True)
    # Here a false match would be a false pass, so "nine" is not found in "canine".
    for word in case.required:
        if not any(next(iter(automaton.find_all(text, True)), None) for automaton in automata_of_word(word)):
            yield f"required: {word}", True
    for source in case.required_regex:
        if not Pattern(source).is_in(text):
            yield f"required_regex: {source}", True
    for name in case.required_tools:
        readable = [call.arguments is not None for call in read_calls(answer) if call.name == name]
        if not any(readable):
            yield f"required_tools: {name}", not (readable or looks_like_a_call(answer, name))
