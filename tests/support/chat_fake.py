"""A scripted OpenAI-compatible server on the loopback address."""

import json
import threading
import uuid
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Say:
    content: str | None
    finish_reason: str = "stop"
    reasoning: str | None = None
    more: dict = field(default_factory=dict)
    """Further keys of the message."""
    tokens: int = 5
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    headers: dict = field(default_factory=dict)
    prompt_tokens: int = 10


@dataclass
class Raw:
    """A body in any provider's format. Text is sent as it is, and `missing` bytes are promised and not sent."""

    body: dict | str
    status: int = 200
    headers: dict = field(default_factory=dict)
    missing: int = 0


@dataclass
class Refuse:
    status: int
    message: str = "no"
    code: str | None = None
    headers: dict = field(default_factory=dict)


@dataclass
class Drip:
    """`size` spaces every few milliseconds, and no end. `hung_up` is released once for each client that leaves."""

    hung_up: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    size: int = 1


@dataclass
class Server:
    url: str
    requests: list

    def model(self, name, **settings):
        return {"engine": "litellm", "model": f"openai/{name}", "api_base": self.url, **settings}

    def to(self, name):
        return [request for request in self.requests if request["model"] == name]


@contextmanager
def fake_chat(script):
    """`script(request)` gives a text, a Say, a Refuse, a Raw or a Drip. A request gains `text` and `authorization`."""
    requests, closing = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request["text"] = "\n".join(str(message.get("content") or "") for message in request.get("messages", ()))
            request["authorization"] = self.headers["Authorization"]
            requests.append(request)
            if isinstance(action := script(request), Drip):
                self._drip(action)
                return
            status, headers, body = _answer(action, request)
            content = (body if isinstance(body, str) else json.dumps(body)).encode()
            self._begin(status, {**headers, "Content-Length": len(content) + getattr(action, "missing", 0)})
            self.wfile.write(content)

        def _begin(self, status, headers):
            self.send_response(status)
            for name, value in {"Content-Type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.end_headers()

        def _drip(self, action):
            try:
                self._begin(200, {})
                while not closing.wait(0.01):
                    self.wfile.write(b" " * action.size)
            except OSError:
                action.hung_up.release()

        def log_message(self, *arguments):
            pass

    class Quiet(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *arguments):
            """A client that timed out has hung up."""

    with Quiet(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        try:
            yield Server(f"http://127.0.0.1:{server.server_port}/v1", requests)
        finally:
            closing.set()
            server.shutdown()


def _answer(action, request):
    if isinstance(action, Raw):
        return action.status, action.headers, action.body
    if isinstance(action, Refuse):
        return (
            action.status,
            action.headers,
            {"error": {"message": action.message, "code": action.code, "type": action.code}},
        )
    say = action if isinstance(action, Say) else Say(action)
    message = {"role": "assistant", "content": say.content, "reasoning_content": say.reasoning, **say.more}
    body = {
        "id": say.id,
        "object": "chat.completion",
        "created": 0,
        "model": request["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": say.finish_reason}],
        "usage": {"prompt_tokens": say.prompt_tokens, "completion_tokens": say.tokens, "total_tokens": 15},
    }
    return 200, say.headers, body
