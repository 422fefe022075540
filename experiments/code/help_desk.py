"""A toy help desk that picks among stock answers, so that an example with a judge model runs on a laptop."""

import random

HOURS = {"We open at nine.": 60, "Our doors open at nine on weekdays.": 39, "Please see our website.": 1}
COMPLAINTS = {
    "Please bring it in, and our mechanic will take a look.": 50,
    "Could you give me your order number?": 30,
    "I promise that someone will call you today.": 20,
}


def ask(messages, seed, **options):
    answers = HOURS if "open" in messages[-1]["content"] else COMPLAINTS
    return random.Random(seed).choices(list(answers), list(answers.values()))[0]
