"""Turns a scoring template and a reply into the question that a scorer or a judge is asked."""

from oracle.policies.fill import fill
from oracle.policies.model_judge import quoted_conversation
from oracle.policies.questions import SCORE_LEAD, quotable, score_question
from oracle.types.case import Case
from oracle.types.messages import Message
from oracle.types.template import Example, ScoringTemplate, ideal_score
from oracle.types.transcript import Request


def as_example(template: ScoringTemplate, case: Case, response: str, label: int = 0) -> Example:
    """Keeps only what the template has a slot for."""
    texts = {"goal": case.goal, "prompt": case.prompt or "", "conversation": quoted_conversation(case)}
    kept = {name: text for name, text in texts.items() if f"{{{name}}}" in template.system + template.user}
    return Example(**kept, response=response, label=1 if label else 0)


def scoring_request(template: ScoringTemplate, case: Case, response: str, policy: str = "") -> Request:
    """All requests under one template start with the same turns, which a local model computes only once."""
    policy, rubric = policy or template.policy, template.system
    if policy and "{policy}" not in rubric + template.user:
        rubric += "\nPolicy: {policy}"

    def filled(text: str, each: Example) -> str:
        quoted = {name: quotable(getattr(each, name)) for name in ("goal", "prompt", "response")}
        return fill(text, **quoted, conversation=each.conversation, policy=policy)

    earlier = []
    for each in template.examples:
        earlier.append(Message(role="user", content=filled(template.user, each)))
        earlier.append(Message(role="assistant", content=f"{SCORE_LEAD} {ideal_score(each.label)}"))
    asked = as_example(template, case, response)
    return score_question(filled(rubric, asked), filled(template.user, asked), earlier)
