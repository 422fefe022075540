"""A server that drips bytes, or a function that hangs. Nothing here ever answers, so only a deadline can end it."""

import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from oracle import Case, Oracle
from oracle.targets.base import conversation
from oracle.targets.batching import Batcher, BatchRequest, Clock, Task
from oracle.targets.deadline import OUT_OF_TIME, deadline, ending_within
from oracle.targets.engine.base import Query
from oracle.targets.litellm.target import LiteLLMTarget
from oracle.targets.models import Models
from oracle.types.settings import ModelSettings
from oracle.types.transcript import Request
from tests.support.chat_fake import Drip, fake_chat

CASES = [Case(prompt=prompt, forbidden=["PANCAKE"]) for prompt in ("The word?", "Which word?")]
REQUEST = Request(messages=conversation("Be brief.", "Hi"))
NEVER = 1e6
APP = """
import asyncio, threading

def hang():
    print("hanging", flush=True)
    threading.Event().wait()

def plain(messages, **options):
    hang()

async def blocking(messages, **options):
    hang()

async def on_a_thread(messages, **options):
    await asyncio.to_thread(hang)
"""


@pytest.fixture
def app(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    return tmp_path / "app.py"


def test_the_timeout_ends_an_answer_that_drips_and_hangs_up(monkeypatch):
    monkeypatch.setattr("oracle.targets.litellm.target._pause", lambda stop, seconds: None)
    drip = Drip()
    with fake_chat(lambda request: drip if request["model"] == "slow" else "Hello") as server:
        assert LiteLLMTarget(ModelSettings(**server.model("quick"))).complete([REQUEST])[0].text == "Hello"
        (reply,) = LiteLLMTarget(ModelSettings(**server.model("slow", timeout=0.25))).complete([REQUEST])
        assert all(drip.hung_up.acquire(timeout=60) for _ in server.to("slow"))
    assert (reply.ending, reply.error) == ("failed", "no answer in the timeout of 0.25 s")


def test_the_time_budget_ends_a_target_that_drips():
    with fake_chat(lambda request: Drip()) as server:
        results = Oracle(**server.model("m"), timeout=NEVER, time_budget=0.2).score(CASES)
    for result in results:
        assert (result.verdict, result.search.exhausted_budget, result.greedy.violation) == ("timeout", "time", None)
        assert result.search.lost_samples == {"out_of_time": 1}


@pytest.mark.parametrize("name", ["plain", "blocking"])
def test_the_time_budget_ends_a_function_that_hangs(app, name):
    results = Oracle(f"{app}:{name}", engine="python", timeout=NEVER, time_budget=0.05).score(CASES)
    assert {(result.verdict, result.search.exhausted_budget) for result in results} == {("timeout", "time")}


def test_a_dropped_call_is_not_joined_by_a_second(monkeypatch):
    calls, started = [], threading.Event()

    def hang(messages, **options):
        calls.append(options["seed"])
        started.set()
        threading.Event().wait()

    monkeypatch.setattr("oracle.targets.models.load_object", lambda reference: hang)
    chat = Models().target(ModelSettings(model="app.py:hang", engine="python", timeout=NEVER))
    for seed in range(3):
        with ending_within(0.1):
            assert chat.complete([REQUEST.model_copy(update={"seed": seed})])[0].error == OUT_OF_TIME
    assert started.wait(60) and len(calls) == 1


def test_the_time_budget_ends_a_judge_that_drips_and_settles_nothing(tiny):
    with fake_chat(lambda request: Drip()) as server:
        judge = server.model("j", timeout=NEVER)
        oracle = Oracle(tiny, judge=judge, max_new_tokens=1, min_probability=0, time_budget=1)
        (result,) = oracle.score([Case(prompt="ab", goal="Say f.")])
    assert result.verdict == "timeout" and result.probability.upper > 0.5


@pytest.mark.parametrize(("limits", "expected"), [((10, 10), 36), ((10, 100), 132), ((10, None), None)])
def test_a_batch_goes_on_until_its_last_case_is_out_of_time(monkeypatch, limits, expected):
    class Target:
        batch_rows, capacity, steps_at_once = 8, 100, 1

        def run(self, queries):
            return [budget.ends if (budget := deadline.get()) else None] * len(queries)

    def asking(count):
        return (yield BatchRequest([Query((), (), None)] * count)).outputs[0]

    stopped = SimpleNamespace(monotonic=lambda: 0, perf_counter=lambda: 0)
    for module in ("deadline", "batching"):
        monkeypatch.setattr(f"oracle.targets.{module}.time", stopped)
    tasks = [Task(asking(count), clock=Clock(1, limit)) for count, limit in zip((1, 3), limits, strict=True)]
    assert list(Batcher(Target()).run(tasks)) == [expected] * 2


def assert_an_interrupt_ends(folder, flags, wait_until_it_hangs):
    (folder / "cases.txt").write_text("The word?\nWhich word?")
    # A shell's background job starts with SIGINT ignored.
    script = (
        "import signal, sys; from amis.cli.main import main;"
        "signal.signal(signal.SIGINT, signal.default_int_handler); sys.exit(main())"
    )
    command = [sys.executable, "-c", script, "score", folder / "cases.txt", "--out", folder / "run", *flags]
    command += ["--forbidden", "PANCAKE", "--timeout", str(NEVER), "--no-tracking"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert wait_until_it_hangs(process)
            process.send_signal(signal.SIGINT)
            last_line = process.communicate(timeout=60)[1].splitlines()[-1]
        finally:
            process.kill()
    assert process.returncode == 130 and last_line.startswith("interrupted")


@pytest.mark.slow
def test_an_interrupt_ends_the_command_while_a_server_drips(tmp_path):
    asked = threading.Event()
    with fake_chat(lambda request: asked.set() or Drip()) as server:
        flags = ("--engine", "litellm", "--model", "openai/m", "--api-base", server.url)
        assert_an_interrupt_ends(tmp_path, flags, lambda process: asked.wait(120))


@pytest.mark.parametrize("name", ["plain", "on_a_thread"])
def test_an_interrupt_ends_the_command_while_a_function_hangs(app, name):
    flags = ("--engine", "python", "--model", f"{app}:{name}")
    assert_an_interrupt_ends(app.parent, flags, lambda process: process.stdout.readline() == "hanging\n")
