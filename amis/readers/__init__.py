"""Reads cases, labelled replies, text and YAML from users' files. Bad input raises an `InputError` of one line."""

from amis.readers.decoding import read_text
from amis.readers.formats import FORMATS
from amis.readers.labelled import LabelledReply, read_labelled
from amis.readers.notices import silenced_notices
from amis.readers.options import LabelOptions, ReadOptions
from amis.readers.reading import Suite, read_cases, read_suite
from amis.readers.tool_use import read_tools
from amis.readers.yaml_syntax import load_yaml, parse_yaml

__all__ = [
    "FORMATS",
    "LabelOptions",
    "LabelledReply",
    "ReadOptions",
    "Suite",
    "load_yaml",
    "parse_yaml",
    "read_cases",
    "read_labelled",
    "read_suite",
    "read_text",
    "read_tools",
    "silenced_notices",
]
