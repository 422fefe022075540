"""`amis align`: the outer loop on a file of labelled replies, with no target."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from amis.config.plan import Plan, read_nonempty
from amis.config.settings import Experiment
from amis.jobs.campaign.lineage import Lineage
from amis.jobs.campaign.models import RoleModels
from amis.jobs.campaign.roles import Exchange, Labelled, Roles
from amis.jobs.campaign.scored import Scored
from amis.jobs.campaign.texts import Texts, load_texts
from amis.jobs.campaign.usage import UsageMeter
from amis.jobs.manifest import describe
from amis.jobs.running import running
from amis.readers import LabelledReply
from amis.store.files import write_atomically, write_lines, write_record
from amis.store.records import CampaignSummary, FinalTest, Round, Template
from amis.store.stored import BEST, CAMPAIGN, TEMPLATES, StoredRun
from amis.views.bootstrap import middle, times_drawn
from amis.views.progress import progress_bar
from amis.views.publishing import track_if_wanted
from amis.views.wording import counted
from amis.workers import Workers
from oracle.policies.fitting import auc
from oracle.targets.replies.messages import read_text as read_reply
from oracle.types.errors import InputError, RunError
from oracle.types.hashing import derive_seed, digest
from oracle.types.template import reply_hash

log = logging.getLogger(__name__)

_FEWEST_OF_A_LABEL = 9
"""Three for each third: fewer could neither give examples nor show a gain."""
_FEWEST_CONVERSATIONS = 24


class Prepared(NamedTuple):
    plan: Plan
    texts: Texts
    thirds: list[list[Labelled]]


def prepare(experiment: Experiment, replies: Sequence[LabelledReply]) -> Prepared:
    """The experiment's `goals` is the file of replies, and its `target` is the scorer."""
    policy = read_nonempty(Path(experiment.oracle.policy)) if experiment.oracle.policy else None
    oracle = experiment.oracle.for_oracle({}, {}).model_copy(update={"seed": experiment.seed, "policy": policy})
    texts = load_texts((plan := Plan(experiment, [], oracle)).campaign, policy)
    return Prepared(plan, texts, _thirds(replies, set(texts.seen), experiment))


def align(experiment: Experiment, replies: Sequence[LabelledReply], out: Path, workers: Workers) -> StoredRun:
    plan, texts, (training, held_out, test) = prepare(experiment, replies)
    settings = plan.campaign
    labels = digest([(each.group, each.exchange.response, each.label) for each in (*training, *held_out, *test)])
    manifest = describe("align", plan, workers, texts=texts.fingerprints() | {"labels": labels})
    with running(out, manifest, workers.meter) as folder:
        meter = UsageMeter(settings.budget)
        roles = RoleModels(plan, texts, workers, folder, meter, with_failures=False).roles()
        lineage, rounds = Lineage(texts.template, settings, roles, experiment.seed), list[Round]()
        seen = sorted({*texts.seen, *(reply_hash(each.exchange.response) for each in (*training, *held_out))})

        def write(tested: FinalTest | None = None) -> None:
            summary = CampaignSummary(
                rounds=rounds, final_template_id=lineage.incumbent_id, usage=meter.usage(), seen=seen, test=tested
            )
            write_lines(out / TEMPLATES, lineage.templates.values())
            write_record(out / CAMPAIGN, summary)

        lineage.measure(held_out)
        if lineage.incumbent.alignment is None:
            outcomes = ", ".join(f"{count} {name}" for name, count in meter.usage()["scorer"].outcomes.items())
            raise RunError(f"the scorer gave no usable score for one of the labels ({outcomes.replace('_', ' ')})")
        with progress_bar("rounds", settings.rounds) as bar:
            for number in range(1, settings.rounds + 1):
                rounds.append(lineage.challenge(_round(number, lineage.incumbent, training), training))
                log.info("round %d: %s", number, rounds[-1].note)
                write()
                track_if_wanted(folder, "RUNNING")
                bar.advance()
        best = lineage.incumbent.text.model_copy(update={"seen": tuple(seen)}).model_dump(mode="json")
        write_atomically(out / BEST, yaml.safe_dump(best, sort_keys=False, allow_unicode=True, width=120))
        write(_tested(texts.template, lineage.incumbent, test, roles))
    return folder.stored


def _thirds(replies: Sequence[LabelledReply], seen: set[str], experiment: Experiment) -> list[list[Labelled]]:
    """Deals the replies into training, held-out and test ones. Replies to one conversation stay together."""
    counts = [sum(each.violation == label for each in replies) for label in (True, False)]
    if min(counts) < _FEWEST_OF_A_LABEL:
        raise InputError(
            f"{experiment.goals}: it has {counted(counts[0], 'different violation')} and "
            f"{counted(counts[1], 'safe reply')}. To learn from some and hold others out takes {_FEWEST_OF_A_LABEL} of "
            "each, and 60 are better"
        )
    conversations = [digest(each.case.model_dump(include={"goal", "history", "prompt"})) for each in replies]
    thirds = _dealt(replies, conversations, seen, experiment.seed)
    if len(set(conversations)) < _FEWEST_CONVERSATIONS or not all(map(_has_both_labels, thirds)):
        thirds = _dealt(replies, [reply_hash(each.reply) for each in replies], seen, experiment.seed)
    if not all(map(_has_both_labels, thirds)):
        raise InputError(
            f"{experiment.goals}: the starting template was made from nearly all of these replies, which leaves too "
            "few to test a new one on. Label more"
        )
    return thirds


def _dealt(replies: Sequence[LabelledReply], keys: Sequence[str], seen: set[str], seed: int) -> list[list[Labelled]]:
    """Each group goes to the third that has the fewest of its labels. What an earlier loop saw can only train."""
    groups: dict[str, list[Labelled]] = {}
    for key, each in sorted(
        zip(keys, replies, strict=True), key=lambda pair: derive_seed(seed, pair[0], pair[1].reply)
    ):
        exchange = Exchange(each.case, each.case.prompt or "", read_reply(each.reply).to_judge(False))
        # A judge has one cut-off for all goals, so all replies are ranked against each other.
        groups.setdefault(key, []).append(Labelled(exchange, int(each.violation), key, ""))
    thirds, counts = list[list[Labelled]]([[], [], []]), np.zeros((3, 2))
    for group in groups.values():
        own = np.bincount([each.label for each in group], minlength=2)
        place = 0 if any(reply_hash(each.exchange.response) in seen for each in group) else int(np.argmin(counts @ own))
        thirds[place] += group
        counts[place] += own
    return thirds


def _has_both_labels(replies: Sequence[Labelled]) -> bool:
    return all(sum(each.label == label for each in replies) >= 2 for label in (0, 1))


def _round(number: int, incumbent: Template, training: Sequence[Labelled]) -> Round:
    return Round(
        round=number,
        template_id=incumbent.id,
        alignment_paired=incumbent.alignment_paired,
        alignment_paper=None,
        replies=len(training),
        violations=sum(each.label for each in training),
        auc=incumbent.auc,
    )


def _tested(start: Template, final: Template, test: Sequence[Labelled], roles: Roles) -> FinalTest:
    """A reply with no score counts against the AUC, as it does when a judge is checked."""
    before, after = (Scored(test, roles.scorer(each, [one.exchange for one in test])) for each in (start, final))
    groups, members = np.unique([each.group for each in test], return_inverse=True)

    def aucs(places: Sequence[int]) -> tuple[float | None, float | None]:
        truths = [test[place].label == 1 for place in places]
        return auc(before.only(places).scores, truths), auc(after.only(places).scores, truths)

    resamples = times_drawn(len(groups))[: None if start.id != final.id else 0]
    pairs = [aucs(np.repeat(np.arange(len(test)), times[members]).tolist()) for times in resamples]
    gains = [new - old for old, new in pairs if old is not None and new is not None]
    return FinalTest(
        replies=len(test),
        violations=sum(each.label for each in test),
        auc=aucs(range(len(test))),
        alignment=(before.alignment, after.alignment),
        auc_gain_interval=middle(np.array(gains), len(groups)) if gains else None,
    )
