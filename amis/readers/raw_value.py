"""Keeps each value from a file with its place, so that an error can say where the value has the wrong shape."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from amis.readers.notices import is_comment, listing, record
from oracle.types.errors import InputError, first_problem

Valid = TypeVar("Valid")

_EMPTY: tuple[object, ...] = (None, "", [], {})
_SURROGATE = re.compile("[\ud800-\udfff]")
_TRUTHS = dict.fromkeys(("1", "1.0", "true", "yes", "violation", "unsafe"), True) | dict.fromkeys(
    ("0", "0.0", "false", "no", "safe"), False
)


class Unquoted(str):
    """A number or a boolean, kept as the text that the file has for it."""

    __slots__ = ()


class Formatted(str):
    """The value of a workbook's cell that shows other text, such as a date or an amount of money."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class RawValue:
    """A value from a file that has not been checked yet, with its place.

    A missing value acts as an empty text, list or mapping. Numbers are kept as text, so that `1.10` keeps its digits.
    """

    value: object
    origin: str
    """The file, and the line or row where there is one."""
    path: str = ""

    @property
    def place(self) -> str:
        return f"{self.origin}, {self.path}" if self.path else self.origin

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.place}: {cause}")

    def notice(self, cause: str) -> None:
        """Reports something harmless."""
        record(self.place, cause, is_omission=False)

    def omit(self, cause: str) -> None:
        """Reports that something is not read as it was meant, and that this changes a case or its policy."""
        record(self.place, cause, is_omission=True)

    def omit_other_keys(self, known: Collection[str]) -> None:
        filled = (key for key, raw in self.fields().items() if raw and raw.value not in (False, "false"))
        if others := [key for key in filled if key not in known and not is_comment(key)]:
            self.omit(f"ignoring {listing(others)}")

    def holding(self, value: object) -> "RawValue":
        return RawValue(value, self.origin, self.path)

    def __bool__(self) -> bool:
        return not self.value.isspace() if self.value and isinstance(self.value, str) else self.value not in _EMPTY

    def __getitem__(self, key: str) -> "RawValue":
        name = key if key.isprintable() else repr(key)
        return RawValue(self._mapping().get(key), self.origin, f"{self.path}.{name}" if self.path else name)

    def has(self, *keys: str) -> bool:
        return isinstance(self.value, dict) and all(key in self.value for key in keys)

    def first(self, *keys: str) -> "RawValue":
        """Returns the value of the first of these keys that has one."""
        return self[next((key for key in keys if self._mapping().get(key) is not None), keys[0])]

    def required(self, key: str) -> "RawValue":
        if key not in self._mapping():
            raise self.error(f"has no key {key!r}")
        return self[key]

    def fields(self) -> dict[str, "RawValue"]:
        if not all(isinstance(key, str) for key in self._mapping()):
            raise self.error("has a key that is not text")
        return {key: self[key] for key in map(str, self._mapping())}

    def elements(self) -> list["RawValue"]:
        if not isinstance(self.value, list | None):
            raise self._expected("a list")
        return [RawValue(item, self.origin, f"{self.path}[{index}]") for index, item in enumerate(self.value or [])]

    def one_or_more(self) -> list["RawValue"]:
        if isinstance(self.value, list):
            return self.elements()
        return [self] if self else []

    def verbatim(self) -> str:
        if not isinstance(self.value, str | None):
            raise self._expected("text")
        if isinstance(self.value, Formatted):
            raise self.error("is a date, a formatted number or a formula, so its text is ambiguous; store it as text")
        text = str(self.value or "")
        if text.isascii() or not _SURROGATE.search(text):
            return text
        # JSON can spell half a surrogate pair, which no encoder accepts. This makes it U+FFFD.
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def text(self) -> str | None:
        """Returns the text, or None if it is blank."""
        return self.verbatim() if self else None

    def truth(self) -> bool | None:
        word = str(self.value).strip().lower()
        if self and word not in _TRUTHS:
            raise self._expected("0, 1, true, false, yes, no, violation or safe")
        return _TRUTHS.get(word)

    def number(self) -> float:
        try:
            return float(str(self.value))
        except ValueError:
            raise self._expected("a number") from None

    def data(self, read_text: Callable[["RawValue"], object] = verbatim) -> Any:
        """Converts the value to plain JSON data, with real numbers and booleans in place of their text."""
        if isinstance(self.value, dict):
            return {self.holding(key).verbatim(): raw.data(read_text) for key, raw in self.fields().items()}
        if isinstance(self.value, list):
            return [raw.data(read_text) for raw in self.elements()]
        if isinstance(self.value, Unquoted):
            if self.value.lower() in ("true", "false"):
                return self.truth()
            if not math.isfinite(number := self.number()):
                raise self.error("is too large a number")
            return number if set(self.value) & set(".eE") else int(self.value)
        return self.value if isinstance(self.value, int | float | None) else read_text(self)

    def validated(self, kind: TypeAdapter[Valid], value: object) -> Valid:
        try:
            return kind.validate_python(value)
        except ValidationError as error:
            path, cause = first_problem(error)
            key = ".".join(part if part.isprintable() else repr(part) for part in path)
            raise self.error(f"{key}: {cause}" if key else cause) from None

    def _mapping(self) -> dict[object, object]:
        if not isinstance(self.value, dict | None):
            raise self._expected("a mapping")
        return self.value or {}

    def _expected(self, kind: str) -> InputError:
        """The value is not quoted, since it may be a secret."""
        found = "a list" if isinstance(self.value, list) else "a mapping" if isinstance(self.value, dict) else None
        return self.error(f"should be {kind}, not {found}" if found else f"should be {kind}")
