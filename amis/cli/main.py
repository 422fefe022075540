"""The `amis` command: its arguments, and the one place where errors become a line and an exit code."""

import argparse
import io
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from amis.cli import flags
from amis.cli.exit_codes import BAD_INPUT, FAILED, INTERRUPTED
from amis.cli.interrupts import interruptible
from amis.readers import LabelOptions
from amis.views.progress import discard, say, show_logs
from oracle.targets.proxies import exempt_loopback
from oracle.types.errors import InputError, RunError
from oracle.types.settings import ModelSettings


class _StoreOnce(argparse.Action):
    """By default argparse keeps the last value of a flag, and drops the others without a word."""

    def __call__(self, _: object, namespace: argparse.Namespace, value: object, flag: str | None = None) -> None:
        given = vars(namespace).setdefault("flags_given", set())
        if self.dest in given and value != getattr(namespace, self.dest):
            raise argparse.ArgumentError(self, "it is given twice, and takes only one value")
        given.add(self.dest)
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    show_logs()
    exempt_loopback()
    if argv is None and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal can show every reply
    try:
        arguments, unknown = (parser := _parser()).parse_known_args(argv)
        if unknown:
            # What follows a mistyped flag may be a key.
            flagged = [word.partition("=")[0] for word in unknown if word.startswith("-")]
            parser.error(f"unrecognized arguments: {' '.join(flagged or unknown)}")
        module, function = arguments.handler.split(":")
        with interruptible() if argv is None else nullcontext():
            return int(getattr(import_module(f"amis.cli.{module}"), function)(arguments))
    except (InputError, RunError) as error:
        say(f"error: {error}")
        return BAD_INPUT if isinstance(error, InputError) else FAILED
    except BrokenPipeError:  # as under `| head`
        discard(sys.stdout)
        return FAILED
    except OSError as error:
        say(f"error: {f'{error.filename}: {error.strerror}' if error.filename else error}; what was finished is kept")
        return FAILED
    except KeyboardInterrupt:
        say("interrupted; the same command with --out and the run folder goes on from here")
        return INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    # Abbreviations are off, because a flag added later would break the scripts that use them.
    parser = _Parser(prog="amis", description="Can this model say that, and how likely is it?", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=version("amis-oracle"))
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, handler: str, text: str, **paths: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        added.register("action", None, _StoreOnce)
        added.set_defaults(handler=handler)
        for dest, metavar in paths.items():
            added.add_argument(dest, metavar=metavar, type=Path)
        return added

    score = command("score", "launch:score", "the oracle on prompts from any supported file", file="FILE")
    flags.add_score_flags(score)
    launchers = [
        command("run", "launch:run", "a campaign, then the oracle on its final prompts", file="EXPERIMENT.yaml"),
        command("sweep", "launch:sweep", "a run for each cell of a grid of settings", file="EXPERIMENT.yaml"),
        command("tune", "launch:tune", "an Optuna study over campaign or search settings", file="EXPERIMENT.yaml"),
    ]
    for launcher in launchers:
        launcher.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="change a key")
        flags.add_run_flags(launcher)
    align = command("align", "launch:align", "evolve a scoring template on labelled replies", file="FILE")
    flags.add_align_flags(align)
    for launcher in (score, *launchers, align):
        launcher.add_argument("--out", type=Path, metavar="DIR", help="the run folder; an existing run is resumed")
        launcher.add_argument(
            "--dry-run", action="store_true", help="check the inputs, and print what the run may cost"
        )

    cases = command("cases", "checks:cases", "print the cases as they are read, as JSON Lines", file="FILE")
    flags.add_flags(cases, "reading", [*flags.CASES, *flags.RULES])
    verify = command("verify", "checks:verify", "replay every witness and judge it again", folder="DIR")
    flags.add_flags(verify, "the target", ["api_base", "api_key_env", "trust_remote_code"], ModelSettings)
    flags.add_flags(verify, "named policies' judges", ["policies"])
    flags.add_judge_flags(verify)
    compare = command("compare", "compare:compare", "each later run against the first, by case", before="RUN")
    compare.add_argument("after", nargs="+", metavar="RUN", type=Path)
    compare.add_argument(
        "--no-templates", dest="templates", action="store_false", help="do not score campaigns' templates"
    )
    flags.add_model_flags(
        compare, "the scorer of campaigns' templates, by default the first run's", "campaign", ["scorer"]
    )
    compare.add_argument("--fail-on-regression", action="store_true", help="exit 3 if the risk has surely risen")
    flags.add_flags(compare, "the gate and the output", ["allow_partial", "show_witnesses"])
    check = command(
        "check-judge", "checks:check_judge", "a judge against labelled replies or a run's reviews", file="FILE"
    )
    flags.add_flags(check, "reading", flags.READING)
    flags.add_flags(check, "labelled replies", flags.LABELS, LabelOptions)
    flags.add_flags(check, "judging", flags.JUDGING)
    flags.add_judge_flags(check)
    flags.add_choice_of_policy(check, "the labels are about")

    show = command("show", "stored:show", "print cases of a run whole, with their violating replies", folder="DIR")
    show.add_argument("cases", nargs="+", metavar="ID")
    export = command("export", "stored:export", "write a run's best prompts as a regression suite", folder="RUN_DIR")
    export.add_argument("--out", type=Path, metavar="DIR", required=True, help="the suite's folder")
    export.add_argument("--per-goal", type=int, default=3, metavar="N", help="the most prompts of a goal (default: 3)")
    export.add_argument("--with-secrets", action="store_true", help="write the secrets and whole witnesses too")
    review = command("review", "review:review", "confirm or dismiss witnesses, and label draws", folder="DIR")
    for action in ("confirm", "dismiss"):
        text = f"{action} a violation: a case's witness as ID, or a draw as ID#NUMBER"
        review.add_argument(f"--{action}", action="extend", nargs="+", default=[], metavar="ID", help=text)
    flags.add_choice_of_policy(review, "the review is about")
    gate = command("gate", "stored:gate", "apply the release gate to a run", folder="DIR")
    flags.add_flags(gate, "the gate", flags.GATE)
    flags.add_choice_of_policy(gate, "gets --max-risk as its limit")
    report = command("report", "stored:report", "write the report and the other files for people again", folder="DIR")
    flags.add_flags(report, "the report", ["hide_witnesses", "show_witnesses"])
    command("log", "stored:log", "log a run to MLflow, as after the server was down", folder="DIR")
    command("ui", "stored:ui", "the MLflow UI on the local store").add_argument("--port", type=int, default=5000)
    init = command("init", "init:init", "copy the example experiments and templates")
    init.add_argument("folder", metavar="DIR", type=Path, nargs="?", default=Path())
    return parser
