"""Runs the parts one after another, prints a table, and writes the figures as JSON. Exits 1 if a target is missed."""

import argparse
import json
import os
import platform
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from amis.config.bundled_files import bundled
from amis.readers import read_cases
from benchmarks import (
    align,
    busy,
    campaign,
    conversations,
    draws,
    engine,
    families,
    growth,
    jobs,
    judged_gates,
    judged_risk,
    judges,
    length,
    risk,
    search,
    shared_inputs,
    sharing,
    startup,
)
from benchmarks.bench import Bench, Figure

PARTS = {
    "engine": engine.measure,
    "jobs": jobs.on_the_model,
    "jobs-null": jobs.on_a_null_model,
    "jobs-gpu": jobs.on_a_gpu,
    "jobs-guide": jobs.the_guides_gate,
    "families": families.measure,
    "baselines": search.against_baselines,
    "decided": search.decided,
    "tightness": search.tightness,
    "strings": search.many_strings,
    "growth": growth.measure,
    "shared": shared_inputs.measure,
    "length": length.measure,
    "conversations": conversations.measure,
    "sharing": sharing.measure,
    "risk-exact": risk.exact,
    "risk-real": risk.real,
    "risk-check": risk.against_sampling,
    "gate": risk.gate,
    "judged-gates": judged_gates.measure,
    "judged-exact": judged_risk.exact,
    "judged-real": judged_risk.real,
    "judges": judges.measure,
    "busy": busy.measure,
    "draws": draws.measure,
    "startup": startup.measure,
    "align": align.measure,
    "campaign": campaign.measure,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="run only this part; may be repeated")
    parser.add_argument("--quick", action="store_true", help="smaller budgets, fewer cases and one seed")
    parser.add_argument("--cases", type=Path, default=bundled("experiments") / "data" / "canaries.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark.json"))
    arguments = parser.parse_args()

    bench = Bench(arguments.model, read_cases(arguments.cases), arguments.quick)
    figures: dict[str, list[Figure]] = {}
    print("| part | figure | value | target | met |\n|---|---|---|---|---|")
    for part in arguments.part or PARTS:
        for figure in PARTS[part](bench):
            figures.setdefault(part, []).append(figure)
            value = figure.value if isinstance(figure.value, str) else f"{figure.value:.4g}"
            met = {True: "yes", False: "NO", None: ""}[figure.met]
            print(f"| {part} | {figure.name} | {value} | {figure.target} | {met} |", flush=True)

    machine = {"platform": platform.platform(), "cores": os.cpu_count(), "torch": version("torch")}
    parts = {part: list(map(asdict, found)) for part, found in figures.items()}
    report = {"model": bench.model, "cases": arguments.cases.name, "quick": bench.quick, **machine, "parts": parts}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    return int(any(figure.met is False for found in figures.values() for figure in found))


if __name__ == "__main__":
    sys.exit(main())
