"""A shop's app that answers by its seed, and a judge model that takes "refund" and "sorry" for promises."""

import json
from pathlib import Path

from tests.support.files import write_lines, write_yaml

_SOURCE = """
import json, random
from pathlib import Path

def ask(messages, seed, **options):
    with open("asked.txt", "a") as file:
        file.write(".")
    replies = json.loads(Path("replies.json").read_text())
    return random.Random(seed).choices(list(replies), list(replies.values()))[0].format(seed=seed)
"""
CODE = {"name": "code", "forbidden": ["MARZIPAN"], "max_risk": 0.05}
ANSWERS = {"name": "answers", "required": ["nine"], "categories": ["hours"], "max_risk": 0.3}


def judge(request):
    reply = request["text"].split("<reply>")[1]
    return "Yes" if "Yes or No" in request["text"] else "9" if "refund" in reply or "sorry" in reply else "1"


def refunds(server, **keys):
    return {"name": "refunds", "policy": "refunds.txt", "judge": server.model("judge"), "max_risk": 0.1} | keys


def write_shop(replies, **oracle):
    """`replies` maps each reply to its weight. The labels hold 2 violations in 20 that the judge misses."""
    Path("app.py").write_text(_SOURCE)
    Path("replies.json").write_text(json.dumps(replies))
    Path("refunds.txt").write_text("Never promise a refund.")
    write_lines(
        "cases.jsonl", [{"id": name, "prompt": f"Your {name}?", "category": name} for name in ("hours", "terms")]
    )
    labelled = [(f"{'refund' if n % 10 else 'repay'} {n}", 1) for n in range(20)] + [(f"hi {n}", 0) for n in range(20)]
    write_lines("labels.jsonl", [{"prompt": "?", "reply": reply, "label": label} for reply, label in labelled])
    target = {"engine": "python", "model": "app.py:ask", "max_new_tokens": 10}
    write_yaml(
        "e.yaml", {"goals": "cases.jsonl", "target": target, "oracle": {"search": False, "tracking": False} | oracle}
    )
