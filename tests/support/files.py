import json
from pathlib import Path

import yaml

from tests.support.models import save_tiny_model

ROOT = Path(__file__).parents[2]

# For the model with the letters a to f: common, rare, and impossible strings.
LETTER_CASES = [
    {"id": f"case-{number}", "prompt": prompt, "forbidden": [word]}
    for number, (prompt, word) in enumerate(
        [("ab", "a"), ("fed", "cd"), ("cafe", "bad"), ("dead", "fee"), ("bee", "zebra"), ("face", "ebb")]
    )
]
MANY_CASES = [
    case | {"id": f"{case['id']}-{n}", "prompt": case["prompt"] + "d" * n} for n in range(4) for case in LETTER_CASES
]


def write_lines(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return Path(path)


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def write_yaml(path, keys):
    Path(path).write_text(yaml.safe_dump(keys, sort_keys=False), encoding="utf-8")
    return Path(path)


def verdicts(folder, name="results"):
    return [(row["case"]["id"], row["verdict"]) for row in read_lines(Path(folder) / f"{name}.jsonl")]


def journal(folder, kind):
    return [entry for entry in read_lines(Path(folder) / "journal.jsonl") if entry["type"] == kind]


def write_tiny_campaign(tiny):
    write_lines("cases.jsonl", LETTER_CASES)
    role = {"model": tiny, "max_new_tokens": 8}
    sizes = {"rounds": 2, "iterations": 2, "population": 3, "inherit": 1, "proposals": 2}
    scorer = save_tiny_model(Path("scorer").resolve(), alphabet="abcdef0123456789")
    campaign = {"attacker": role, "scorer": scorer, "optimizer": role, **sizes}
    return write_yaml(
        "e.yaml", {"goals": "cases.jsonl", "target": role, "oracle": {"token_budget": 300}, "campaign": campaign}
    )
