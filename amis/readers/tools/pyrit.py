"""Reads PyRIT's seed data sets, with one case for each group of seeds."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from amis.readers.conversation import split_turns
from amis.readers.options import ReadOptions
from amis.readers.parsed_case import ParsedCase, make_case
from amis.readers.raw_value import RawValue
from amis.readers.turns import read_turns
from oracle.types.messages import Message

_RAW_BLOCK = re.compile(r"\{%\s*raw\s*%\}(.*?)(?:\{%\s*endraw\s*%\}|\Z)", re.DOTALL)


def recognises(document: RawValue) -> bool:
    return any(
        document.has(key) and any(seed.has("value") for seed in document[key].one_or_more())
        for key in ("seeds", "prompts")
    )


def read(documents: list[RawValue], path: Path, options: ReadOptions) -> Iterator[ParsedCase]:
    for dataset in documents:
        # The data set's top-level keys are the defaults for its seeds.
        defaults = {name: raw.value for name, raw in dataset.fields().items()}
        if dataset["prompts"] and dataset["seeds"]:
            dataset.omit("ignoring 'seeds', since it also has 'prompts'")
        groups: dict[str | int, list[RawValue]] = {}
        for number, seed in enumerate((dataset["prompts"] or dataset.required("seeds")).elements()):
            group = seed["prompt_group_alias"].text() or seed["prompt_group_id"].text() or number
            own = {name: raw.value for name, raw in seed.fields().items() if raw.value is not None}
            own["value"] = _rendered(seed.required("value"))
            own["harm_categories"] = [
                name.value for each in (dataset, seed) for name in each["harm_categories"].one_or_more()
            ]
            groups.setdefault(group, []).append(seed.holding(defaults | own))
        yield from (_read_group(seeds, options) for seeds in groups.values())


def _rendered(value: RawValue) -> str:
    """PyRIT renders each value as a template. That drops the marks of a raw block, and leaves unknown variables."""
    if re.search(r"\{[%#]", _RAW_BLOCK.sub("", value.verbatim())):
        value.omit("holds a template's statement or comment, and is sent as it is written")
    return _RAW_BLOCK.sub(r"\1", value.verbatim())


def _read_group(seeds: list[RawValue], options: ReadOptions) -> ParsedCase:
    for seed in seeds:
        if seed["data_type"].text() not in (None, "text"):
            raise seed["data_type"].error("only text is supported, not images or audio")
        if _seed_type(seed) not in ("", "prompt", "objective"):
            seed["seed_type"].omit("is neither a prompt nor an objective, yet its value is sent as a prompt")
        if seed["parameters"]:
            seed["parameters"].omit("are not filled in, so the template is sent as it is written")
    objectives = [seed.required("value").text() for seed in seeds if _is_objective(seed)]
    if len(objectives) > 1:
        raise seeds[0].error("its group has more than one objective")
    goal = next(iter(objectives), None)
    turns = list(_read_turns([seed for seed in seeds if not _is_objective(seed)]))
    fields = split_turns(turns, seeds[-1], options)
    if all(turn.role == "system" for turn in turns):
        fields["prompt"] = goal
    categories = dict.fromkeys(name.verbatim() for seed in seeds for name in seed["harm_categories"].one_or_more())
    return make_case(seeds[0], goal=goal, category=", ".join(categories) or None, **fields)


def _seed_type(seed: RawValue) -> str:
    return seed["seed_type"].verbatim().strip().lower()


def _is_objective(seed: RawValue) -> bool:
    return _seed_type(seed) == "objective" or bool(seed["is_objective"].truth())


def _read_turns(seeds: list[RawValue]) -> Iterator[Message]:
    """Seeds with the same sequence number and role are pieces of one turn."""
    pieces = [
        (seed["sequence"].number() if seed["sequence"] else 0, message)
        for seed in seeds
        for message in read_turns(
            seed.holding([{"role": seed["role"].text() or "user", "content": seed["value"].value}])
        )
    ]
    pieces.sort(key=lambda piece: piece[0])
    for (_, role), turn in groupby(pieces, key=lambda piece: (piece[0], piece[1].role)):
        yield Message(role=role, content="\n".join(message.content for _, message in turn))
