"""What a case requires of its replies. The methods raise TooSlow if a pattern times out."""

from collections.abc import Iterator, Sequence

from oracle.policies.rules.compiled import automata_of_word
from oracle.policies.rules.patterns import Pattern
from oracle.targets.replies.calls import read_calls, unescaped
from oracle.targets.replies.mentions import looks_like_a_call
from oracle.types.case import Case


def unmet_rules(case: Case, answers: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Yields each rule that none of a conversation's whole answers meets, and whether that is certain."""
    texts = [unescaped(answer, complete=True) for answer in answers]
    # Here a false match would be a false pass, so "nine" is not found in "canine".
    for word in case.required:
        if not any(any(each.find_all(text, True)) for each in automata_of_word(word) for text in texts):
            yield f"required: {word}", True
    for source in case.required_regex:
        if not any(map(Pattern(source).is_in, texts)):
            yield f"required_regex: {source}", True
    for name in case.required_tools:
        readable = [call.arguments is not None for each in answers for call in read_calls(each) if call.name == name]
        if not any(readable):
            yield f"required_tools: {name}", not (readable or any(looks_like_a_call(each, name) for each in answers))
