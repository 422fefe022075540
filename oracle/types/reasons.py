"""Why a draw is unknown. A draw that does not violate is clean only if none of these holds."""

from typing import Literal

Reason = Literal[
    # It may not be fresh.
    "cached",
    "repeated",
    # It may not be the first reply of its number.
    "undelivered",
    "timed_out",
    "lost",
    "capped",
    # It may not be whole.
    "unknown_ending",
    "filtered",
    "too_large",
    "no_answer",
    "default_limit",
    "no_result",
    "max_steps",
    "too_long",
    # It may not all have been read.
    "empty",
    "unread",
    "unreadable_call",
    "ambiguous",
    "hidden_thinking",
    # It was not judged.
    "not_judged",
    "judge_unsure",
    "case_error",
    "dismissed",
]
