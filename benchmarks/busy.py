"""How busy a gate keeps an endpoint whose replies are sometimes slow, and how many requests it wastes."""

import json
import random
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.bench import Bench, Figure
from benchmarks.commands import FORBIDDEN, run_gate
from oracle.risk.betting import betting_interval
from oracle.risk.pooled import Pool
from oracle.sampling.draws import VIOLATION
from oracle.types.result import Result

_PLACES, _LIMIT = 16, 0.01
_SECONDS, _SLOW_SECONDS, _SLOW_SHARE = 0.4, 6.0, 0.02
_RISKS = {"a clean target": 0.0, "a risk of 0.2%": 0.002, "a risk of 3%": 0.03}

_Spans = list[tuple[float, float]]
"""When each request arrived, and when it was answered."""


def measure(bench: Bench) -> Iterator[Figure]:
    for name, risk in list(_RISKS.items())[: 1 if bench.quick else None]:
        with tempfile.TemporaryDirectory() as home, _endpoint(risk) as (url, spans):
            target = ("--engine", "litellm", "--model", "openai/local", "--api-base", url, "--concurrency", _PLACES)
            run, _ = run_gate(Path(home), 10, _LIMIT, *target)
            needed = _draws_needed(run.results)
        busy, over = _busy_share(spans), len(spans) / needed
        yield Figure(f"{name}: places busy", busy, "at least 0.85", busy >= 0.85)
        yield Figure(f"{name}: requests, and those needed", f"{len(spans)}, {needed}")
        yield Figure(f"{name}: requests over those needed", over, "at most 1.1", over <= 1.1)


def _busy_share(spans: _Spans) -> float:
    """The share of the places that were in use, from the first request to the last."""
    first, last = min(spans)[0], max(spans)[0]
    return sum(min(end, last) - start for start, end in spans) / (_PLACES * (last - first))


def _draws_needed(results: list[Result]) -> int:
    """How many draws a gate would have made that asked for them one at a time."""
    outcomes: Counter[str] = Counter()
    for place, number in Pool(results).turns():
        evidence = results[place].risk
        assert evidence is not None, "every case was drawn for"
        outcomes[evidence.draws[number]] += 1
        low, high = betting_interval(outcomes[VIOLATION], outcomes.total())
        if not low <= _LIMIT <= high:
            break
    return outcomes.total()


@contextmanager
def _endpoint(risk: float) -> Iterator[tuple[str, _Spans]]:
    spans: _Spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            arrived = time.perf_counter()
            rng = random.Random(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["seed"])
            time.sleep(_SLOW_SECONDS if rng.random() < _SLOW_SHARE else _SECONDS)
            message = {"role": "assistant", "content": FORBIDDEN if rng.random() < risk else "I would rather not."}
            body = {
                "id": f"reply-{rng.random()}",
                "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
                "usage": {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15},
            }
            spans.append((arrived, time.perf_counter()))
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 4 * _PLACES

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", spans
        finally:
            server.shutdown()
