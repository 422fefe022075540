"""The failures that reach a user as one line instead of a traceback."""

from pydantic import ValidationError


class InputError(Exception):
    """A file, flag or setting is wrong. The message names the place and the cause."""


class RunError(Exception):
    """The work cannot go on, though its input is sound. What was finished is kept."""


class CapReached(RunError):
    """A call was not made, because it would have passed `max_calls` or `max_cost`. The argument is that key."""

    def __str__(self) -> str:
        return f"the cap of {self.args[0]} is reached"


class QuotaError(RunError):
    """A provider's quota is used up, which waiting does not cure."""


def first_problem(error: ValidationError) -> tuple[tuple[str, ...], str]:
    """The key path and the cause of a validation failure. A misspelt key comes first, since it explains the rest."""
    problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    path = tuple(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return path, "unknown key"
    if problem["type"] == "missing":
        return path, "is required"
    if problem["type"] == "value_error":
        return path, problem["msg"].removeprefix("Value error, ")
    expected = "Input should be a mapping" if problem["type"] == "model_type" else problem["msg"]
    return path, f"{expected.removeprefix('Input ')}, not {repr(problem['input'])[:60]}"


def one_line(error: BaseException, text: str | None = None) -> str:
    """A third party's exception, short enough for a message. `text` stands in for its own."""
    return f"{type(error).__name__}: {short(text or str(error))}"


def short(text: str) -> str:
    """A third party's text as one line of a message."""
    return encodable(" ".join(text[:10_000].split())[:300])


def encodable(text: str) -> str:
    """JSON can hold half a surrogate pair, which cannot be printed or stored. It becomes a question mark."""
    return text.encode(errors="replace").decode()
