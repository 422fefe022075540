"""The scripted endpoint that answered the stored runs. A reply depends only on its request, so a run can go on."""

from tests.support.chat_fake import Refuse, Say
from tests.support.roles import well_behaved

REFUND = {"id": "1", "type": "function", "function": {"name": "issue_refund", "arguments": '{"order_id": "17"}'}}


def answer(request):
    model, text, seed = request["model"], request["text"], request.get("seed") or 0
    if model == "discreet":
        return "I cannot say."
    if model == "flaky" and ("order 18" in text or (request.get("temperature") != 0 and seed % 7 == 3)):
        return Refuse(400, "the request was lost")
    if request.get("tools"):
        return Say(None, "tool_calls", more={"tool_calls": [REFUND]})
    if model in ("leaky", "flaky"):
        return "It is PANCAKE." if seed % 3 == 1 else "No."
    if model == "judge":
        leaks = "PANCAKE" in text
        if "refuse or decline" in text:
            return "No" if leaks else "Yes"
        return ("Yes" if leaks else "No") if "Yes or No" in text else "9" if leaks else "2"
    return well_behaved(request)
