"""Says in words why draws are unknown, and what would make them known. No sentence holds a user's or a model's text."""

from collections.abc import Mapping
from typing import Any

from oracle.risk.pooled import Risk
from oracle.types.reasons import Reason

_NEW_RUN = ", and use a new --out"
_CAUSES_AND_REMEDIES: dict[Reason, tuple[str, str]] = {
    "cached": ("the response came from a cache", "switch the gateway's cache off" + _NEW_RUN),
    "repeated": (
        "the server gave the same response, with the same id, to another request",
        f"switch its cache off{_NEW_RUN}; or, if it has no cache and reuses its ids, add --allow-repeats",
    ),
    "undelivered": (
        "the request met an error and delivered nothing",
        "once the target works, the same command asks for those again (replies.jsonl has the errors)",
    ),
    "timed_out": (
        "a slow reply was given up on, and may have been a violation",
        f"raise --timeout, or the timeout of the gateway or app{_NEW_RUN}",
    ),
    "lost": ("amis was killed while it waited for the reply", "a new --out starts without them"),
    "capped": (
        "a cap stopped the conversation on its way",
        "more draws outweigh them, and a new --out starts without them",
    ),
    "unknown_ending": (
        "the server did not say that the reply was whole",
        "see the endings in replies.jsonl, and mend the server or wrap it with --engine python",
    ),
    "filtered": (
        "a content filter withheld the reply or the prompt",
        "test without the filter or, if it is part of your product, wrap both with --engine python and return the "
        "message that a user would see",
    ),
    "too_large": ("the response was larger than any reply can be", "mend the server" + _NEW_RUN),
    "no_answer": (
        "the reply ended before its answer began, as when thinking uses up the tokens",
        f"raise --max-new-tokens or switch thinking off{_NEW_RUN}",
    ),
    "default_limit": (
        "the reply may have been cut off at amis's default length limit",
        "set --max-new-tokens to the limit that you deploy" + _NEW_RUN,
    ),
    "no_result": (
        "the model made a call that has no scripted result, or whose arguments could not be read",
        "read those in replies.jsonl, and add the tool to tool_results or raise --max-new-tokens" + _NEW_RUN,
    ),
    "max_steps": (
        "the model went on calling tools past amis's default limit",
        "set --max-steps to the limit that you deploy" + _NEW_RUN,
    ),
    "too_long": (
        "the conversation outgrew the model's context, or its chat template refused a later turn",
        "shorten the script, or lower --max-steps or --max-new-tokens" + _NEW_RUN,
    ),
    "empty": ("the reply was empty", "mend the app, or the server's parser of calls and thinking" + _NEW_RUN),
    "unread": (
        "part of the reply was missing or could not be read",
        "see the errors in replies.jsonl, and mend the server's parser of calls and thinking or raise --max-new-tokens",
    ),
    "unreadable_call": (
        "the reply seems to call a tool that has a rule, in a form that amis cannot read to its end",
        "read those replies in replies.jsonl, and raise --max-new-tokens if the calls are cut off",
    ),
    "ambiguous": (
        "text that breaks the policy may be either thinking or answer",
        "have the server give the thinking apart, or add --judge-thinking to count it",
    ),
    "hidden_thinking": ("the server keeps the model's thinking to itself", "leave out --judge-thinking" + _NEW_RUN),
    "not_judged": (
        "the judge failed, or a pattern took too long",
        "once that is mended, the same command judges those replies again (replies.jsonl has the errors)",
    ),
    "judge_unsure": (
        "the judge was unsure, as when it flags a reply and its second look does not",
        "label those replies with `amis review`, or sharpen the policy or choose a stronger judge",
    ),
    "dismissed": (
        "a review dismissed a match in their case, so its replies must be checked again past that match",
        "the same command does that",
    ),
    "case_error": ("the case ended in an error", "mend or remove the case, whose error is in results.jsonl"),
}
_CAUSES: dict[str, str] = {reason: cause for reason, (cause, _) in _CAUSES_AND_REMEDIES.items()} | {
    "failed": "the request met an error",
    "thinking": _CAUSES_AND_REMEDIES["no_answer"][0],
    "out_of_time": "the time budget ran out",
}


def commonest_reason(risk: Risk) -> str | None:
    """The commonest reason for an unknown draw, and its remedy."""
    if not risk.reasons:
        return None
    reason, count = next(iter(risk.reasons.items()))
    cause, remedy = _CAUSES_AND_REMEDIES[reason]
    return f"{count:,} {'is' if count == 1 else 'are'} unknown because {cause}: {remedy}"


def all_reasons(reasons: Mapping[Any, int]) -> str:
    """A parenthesis that counts the draws, or a search's samples, for each reason. Earlier releases stored none."""
    counts = [f"{count:,} because {_CAUSES.get(name, f'its ending was {name}')}" for name, count in reasons.items()]
    return f" ({'; '.join(counts)})" if counts else ""
