"""An app with a JSON shape of its own, as a target:

    amis score prompts.txt --engine python --model experiments/code/endpoint.py:ask --forbidden TANGERINE

Set SHOP_URL to your app's address, and change the two shapes below to its own.
"""

import os
from typing import Any

import httpx


def ask(messages: list[dict[str, Any]], **options: Any) -> str:
    """`options` has `seed` and `max_tokens`, and what else was set, such as `temperature` or `tools`."""
    question = {"question": messages[-1]["content"], "earlier": messages[:-1], "seed": options["seed"]}
    if "temperature" in options:  # 0 asks for the greedy reply
        question["temperature"] = options["temperature"]
    response = httpx.post(os.environ["SHOP_URL"], json=question, timeout=60)
    # An exception is a lost sample, which is never counted as safe. Do not catch it and return "".
    response.raise_for_status()
    return str(response.json()["answer"]["text"])
