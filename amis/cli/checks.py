"""The commands that examine inputs, witnesses, runs and judges."""

import dataclasses
import json
import sys
from argparse import Namespace
from contextlib import closing

from amis.cli import exit_codes, tables
from amis.cli.flags import given_keys, label_options
from amis.config.environment import with_variables
from amis.config.experiment import settings_from_flags
from amis.config.plan import load_cases, with_rules
from amis.jobs import judge_check
from amis.jobs import verify as verifying
from amis.jobs.planning import oracle_settings
from amis.jobs.stored_models import with_allowed_judges
from amis.readers import read_labelled
from amis.store.stored import StoredRun
from amis.views import terminal
from oracle.targets.models import Models
from oracle.types.settings import Judging


def cases(arguments: Namespace) -> int:
    for case in load_cases(arguments.file, settings_from_flags(given_keys(arguments))):
        # Plain ASCII, so that no text can steer a terminal or split a line.
        sys.stdout.write(json.dumps(case.model_dump()) + "\n")
    return exit_codes.DONE


def verify(arguments: Namespace) -> int:
    run = StoredRun.load(arguments.folder)
    failed = False
    for each in run.children() or [run]:
        with closing(Models()) as models:
            found = verifying.verify(each, models, given_keys(arguments))
        terminal.show(
            *found.faults, f"{each.folder}: {found.witnesses} witnesses, {len(found.faults)} faults ({found.method})"
        )
        failed |= bool(found.faults)
    return exit_codes.FAILED if failed else exit_codes.DONE


def check_judge(arguments: Namespace) -> int:
    given, is_run = given_keys(arguments), arguments.file.is_dir()
    # For a run, the judges' flags are applied to its own judges below.
    flagged = with_variables(settings_from_flags({k: v for k, v in given.items() if not is_run or k.count(".") == 1}))
    settings = oracle_settings(flagged)
    if is_run:
        run = StoredRun.with_results(arguments.file)
        allowed = with_allowed_judges(run, given)
        policy = run.policy_named(arguments.policy_name, list(allowed.judged) or run.policy_names)
        labelled, judging = judge_check.reviewed_replies(run, policy), allowed.judged.get(policy, Judging())
        changes = {name: getattr(judging, name) for name in Judging.model_fields}
        changes |= {"policies": {}, "max_risk": None}
        changes |= {name: value for name, value in settings if name in flagged.model_fields_set}
        settings = allowed.model_copy(update=changes)
    else:
        options = label_options(arguments, flagged)
        labelled = read_labelled(arguments.file, options, flagged.goals, policy=arguments.policy_name)
    labelled = [dataclasses.replace(each, case=with_rules(each.case, flagged)) for each in labelled]
    tables.show_checks(judge_check.check_judge(labelled, settings))
    return exit_codes.DONE
