"""The examples and tables of the last release's user docs."""

import re
import shlex

import yaml

from tests.releases.folders import HERE

MANUAL = HERE / "bda8fa3/manual"
PAGES = yaml.safe_load((MANUAL / "examples.yaml").read_text(encoding="utf-8"))
TABLES = yaml.safe_load((MANUAL / "tables.yaml").read_text(encoding="utf-8"))
EXPERIMENTS = sorted(str(path.relative_to(MANUAL)) for path in MANUAL.glob("experiments/**/*.yaml"))


def examples(language, *pages):
    return [block[language] for page in pages or PAGES for block in PAGES[page] if language in block]


def commands(*pages):
    """The `amis` commands of the shell examples, each on one line and without its comment."""
    lines = re.findall(r"^ *(amis .*)", "".join(examples("sh", *pages)).replace("\\\n", ""), re.M)
    return [shlex.join(shlex.split(line, comments=True)) for line in lines]
