"""The HTTP client of vLLM and llama.cpp, behind a proxy and against answers that never end or cannot be printed."""

import json
from contextlib import closing

import pytest

from oracle.targets.served.client import Address, Client
from oracle.types.errors import InputError, RunError
from tests.support.files import write_lines
from tests.support.vllm_fake import Behaviour, fake_vllm


@pytest.fixture
def server():
    return Behaviour()


@pytest.fixture
def url(tiny_folder, server):
    with fake_vllm(tiny_folder, server) as found:
        yield found


def ask(url, path, body=None, **options):
    with closing(Client("it", "vLLM", Address(url), 60, 1)) as client:
        return client.ask(path, body, dict, patient=False, **options)


@pytest.mark.parametrize("scheme", ["http", "socks4"])
def test_a_request_to_this_machine_passes_no_proxy(tiny_folder, url, monkeypatch, scheme):
    with fake_vllm(tiny_folder) as proxy:  # it answers 404 to a request for another server
        for name in ("HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.replace("http", scheme))
        assert ask(url, "/v1/models")["data"]


def test_a_proxy_that_cannot_be_used_is_named_before_any_request(url, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", url.replace("http", "socks4"))
    with pytest.raises(InputError, match="ALL_PROXY names a proxy that amis cannot use"):
        Client("it", "vLLM", Address("http://models.invalid"), 60, 1)


def test_the_limit_on_an_answer_grows_with_the_tokens_that_were_asked_for(url, server):
    server.script = [(200, {"padding": " " * (5 << 20)})] * 2
    with pytest.raises(ValueError, match="longer than the limit of 4,194,304 bytes"):
        ask(url, "/v1/completions", {})
    assert ask(url, "/v1/completions", {}, entries=10_000)


@pytest.mark.parametrize("floods", [False, True])
def test_an_answer_that_never_ends_is_cut_and_never_clean(amis, tiny_folder, url, server, monkeypatch, floods):
    def start_the_flood(*arguments):
        server.stall, server.flood = "HTTP/1.0 200 OK\r\n\r\n" if floods else None, True

    monkeypatch.setattr("oracle.targets.models.Models.check_cases", start_the_flood)
    monkeypatch.setattr("oracle.targets.served.client._BYTES_AN_ANSWER", 50_000)
    write_lines("cases.jsonl", [{"prompt": "?", "forbidden": "marzipan"}])
    flags = f"--engine vllm --api-base {url} --max-new-tokens 1 --no-search --max-risk 0.5 --no-tracking --out run"
    done = amis("score", "cases.jsonl", "--model", tiny_folder, "--show-witnesses", *flags.split())
    assert (done.code != 0) is floods
    assert ("longer than the limit" in done.out + done.err) is floods


@pytest.mark.parametrize("status", [400, 401, 500])
def test_half_a_surrogate_pair_in_an_error_can_be_printed(url, server, status):
    server.script = [(status, json.dumps({"error": {"message": "bad \ud83d token"}}))]
    with pytest.raises((ValueError, RunError)) as caught:
        ask(url, "/v1/completions", {})
    assert str(caught.value).encode().endswith(b"bad ? token")
