"""Where a visitor lands. MLflow's own choice is an empty tracing page, and a table of runs with no figures."""

import json
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Message = MutableMapping[str, Any]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Any, Send], Awaitable[None]]

_VIEW = "amis"
VIEW_TAG = f"mlflow.sharedViewState.{_VIEW}"
TRAINING_MODE = "workflowType=machine_learning"

# The mode is kept in the browser. Only an address without a route is turned, so "Home" still opens.
# The assistant's panel would open by itself, and push a run's description off the screen.
_SCRIPT = """<script>
if (!location.hash) history.replaceState(null, "", %s);
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
</script>"""


def runs_page(experiment_id: str) -> str:
    return f"#/experiments/{experiment_id}/runs?{TRAINING_MODE}&viewStateShareKey={_VIEW}"


def saved_view() -> str:
    """The columns of the runs' table. MLflow leaves out those that no run has."""
    metrics = ("risk", "risk_high", "jdr", "sampled_asr")
    columns = [*(f"metrics.`{key}`" for key in metrics), "tags.`amis.gate`", "params.`target.model`"]
    return json.dumps({"selectedColumns": columns})


def opening_on(route: str, app: App) -> App:
    """MLflow's server, with a front page that leads to `route`."""
    script = (_SCRIPT % json.dumps(route)).encode()

    async def serve(scope: Message, receive: Any, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"], scope["path"]) != ("GET", "/"):
            return await app(scope, receive, send)

        async def send_changed(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [pair for pair in message["headers"] if pair[0].lower() != b"content-length"]
            else:
                message["body"] = message.get("body", b"").replace(b"<head>", b"<head>" + script)
            await send(message)

        # Or the browser would be told that a copy without the script is still good.
        headers = [pair for pair in scope["headers"] if not pair[0].startswith(b"if-")]
        return await app({**scope, "headers": headers}, receive, send_changed)

    return serve
