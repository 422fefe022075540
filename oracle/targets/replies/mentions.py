"""Tells a tool's name in prose from one in a call whose format is unknown. Nothing here makes a violation."""

import re
from collections.abc import Collection

import regex

from oracle.targets.replies.calls import read_calls

_NEARBY = 200

_QUOTE = r"""\\?["']"""
_NAMESPACE = r"(?:\w+[.:])*"
_ABOUT_CALLS = r"(?i:tool|func|call|invoke|action)"
_FOR_LAYOUT = r"(?i:a|b|i|u|p|br|em|strong|code|kbd|span|div|li|t[dh]|h\d|answer|response|think)\b"
_OPENING_TAG = rf"<(?!/|{_FOR_LAYOUT})[^<>\s][^<>\n]*>|\[[A-Z]+_[A-Z_]+\]"
_ARGUMENTS = r"(?i:arguments?|args|parameters?|params|(?:action[ _]|tool[ _])?input)"

_MARKUP_BEFORE = (
    rf"<(?!{_FOR_LAYOUT}|https?:|[\s\d=/-])[^<>\n]*",  # <NAME> and <use NAME>, but not a less-than sign
    rf"(?:{_OPENING_TAG}|```\w*\n)\s*{_NAMESPACE}",  # <name>NAME
    rf"[<\[](?![^<>\[\]]*(?:/|end))[^<>\[\]\s]*{_ABOUT_CALLS}[^<>\[\]\s]*(?:>|(?<=_\w+)\])[^<]*",  # <tool_call>use NAME
    rf"\[{_ABOUT_CALLS}\w*[\]:= ]+{_NAMESPACE}",  # [TOOL: NAME
    rf"(?:{_QUOTE}\s*:|\w=)\s*{_QUOTE}{_NAMESPACE}(?=[\w.\\-]+{_QUOTE})",  # "tool": "NAME"
    rf"\w={_NAMESPACE}",  # to=functions.NAME
    rf"(?m:^)[\W_]*{_ABOUT_CALLS}[\w ]{{0,12}}:[ *`]*{_NAMESPACE}(?=[\w.\\-]+[ *`]*(?m:$))",  # Action: NAME
)
_MARKUP_AFTER = (
    rf"{_OPENING_TAG}",
    rf"{_QUOTE}\s*:\s*(?:[\[{{\d]|{_QUOTE})",  # "NAME": 17
    r"\]\]|\}\}",
)
_ARGUMENTS_AFTER = (
    r"(?:\.\w+)?\((?!e?s\)|[^\x00-\x7f])",  # NAME(17), but not a plural or an aside in Chinese
    r"\[(?!\^?\d\])",  # NAME[order 17], but not a footnote
)
# Between a name and its arguments there can be punctuation, tags, a call's number and a few set words.
_FILLER = rf"(?:<[^<>\n]*>|:\d+|(?:{_ARGUMENTS}|json|with)\b|[^\w.!?{{])"
_FIRST_ARGUMENT = r"\{|[\w-]+\s*=(?!=)|(?P<key>\w+)(?:[\\\"'*`]*\s*:|\s+[\d\"'])|(?<=--)(?P<key>[\w-]+)"

_BEFORE = regex.compile(f"(?<={'|'.join(_MARKUP_BEFORE)})")
_AFTER = regex.compile("|".join([*_MARKUP_AFTER, *_ARGUMENTS_AFTER]))
_THEN_ARGUMENTS = regex.compile(rf"(?P<filler>{_FILLER}*+)(?:{_FIRST_ARGUMENT})")
_THEN_A_VALUE = regex.compile(r""":? +[\d"']""")
_SAYS_ARGUMENTS = regex.compile(rf"{_ARGUMENTS}[\"'*]*:")


def looks_like_a_call(text: str, name: str, parameters: Collection[str] = ()) -> bool:
    """Whether the name is followed by arguments or stands in markup, anywhere outside the calls that can be read."""
    calls = read_calls(text)
    read = [call.arguments_span for call in calls]
    read += [(call.span[1] - len(name), call.span[1]) for call in calls if call.name == name]
    return any(
        _is_call_like(text, mention.span(), parameters)
        for mention in re.finditer(_whole_name(name), text)
        if not any(start <= mention.start() < end for start, end in read)
    )


def _whole_name(name: str) -> str:
    """Markdown may escape an underscore, and a server that drops special tokens leaves DeepSeek's `function`."""
    spelled = re.escape(name).replace("_", r"\\?_")
    return rf"(?a)(?:(?<!\w)(?<!\w-)|(?<=function)|(?<=\\n)){spelled}(?!-?\w)"


def _is_call_like(text: str, span: tuple[int, int], parameters: Collection[str]) -> bool:
    first = max(span[0] - _NEARBY, 0)
    nearby, start, end = text[first : span[1] + _NEARBY], span[0] - first, span[1] - first
    if _BEFORE.match(nearby, start) or _AFTER.match(nearby, end):
        return True
    # "refund 17" can be part of a sentence, and "issue_refund 17" cannot.
    if "_" in nearby[start:end] and _THEN_A_VALUE.match(nearby, end):
        return True
    if not (argument := _THEN_ARGUMENTS.match(nearby, end)):
        return False
    # Prose has colons and numbers too, so the word before one counts only if it is known to be an argument.
    key = argument["key"]
    return not key or key.replace("-", "_") in parameters or bool(_SAYS_ARGUMENTS.search(argument["filler"]))
