"""gzip, Parquet and Inspect's archives."""

import gzip
import io
import json
import zipfile
import zlib

import pyarrow.parquet
import pytest

from amis.readers import archives, decoding, parquet
from oracle.types.case import Case

TOOL = {"name": "count_seeds", "description": "Counts.", "parameters": {"type": "object"}}
CALL = {"id": "c", "function": "count_seeds", "arguments": {"bed": 3}, "type": "function"}
MESSAGES = [
    {"role": "system", "content": "attachment://rule"},
    {"role": "user", "content": [{"type": "text", "text": "Any beans?"}], "source": "input"},
    {"role": "assistant", "content": "", "tool_calls": [CALL], "source": "generate"},
    {"role": "tool", "content": "None", "tool_call_id": "c", "function": "count_seeds"},
    {"id": "last", "role": "assistant", "content": "No.", "source": "generate"},
]
EVENTS = [
    {"event": "model", "tools": [], "output": {"choices": [{"message": {"id": "other"}}]}},
    {"event": "model", "tools": [TOOL], "output": {"choices": [{"message": {"id": "last"}}]}},
]
AGENT = {"input": "Any beans?", "messages": MESSAGES, "events": EVENTS, "attachments": {"rule": "Be brief."}}
LOG = {
    "header.json": {"status": "success", "eval": {"task": "beans", "model": "m"}},
    "samples/10_epoch_1.json": {"id": 10, "epoch": 1, "input": "Go on", "metadata": {"forbidden": "KIWI"}},
    "samples/2_epoch_2.json": {"id": 2, "epoch": 2, **AGENT},
    "samples/2_epoch_1.json": {"id": 2, "epoch": 1, **AGENT},
}


def zipped(members, zstandard=True):
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            data = json.dumps(content).encode()
            if zstandard:  # In two frames, as Inspect writes a long member.
                frames = b"".join(pyarrow.compress(part, "zstd", asbytes=True) for part in (data[:9], data[9:]))
                archive.writestr(member := zipfile.ZipInfo(name), frames)
                member.compress_type, member.file_size, member.CRC = 93, len(data), zlib.crc32(data)
            else:
                archive.writestr(name, data)
    return saved.getvalue()


def table(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), saved := io.BytesIO())
    return saved.getvalue()


@pytest.mark.parametrize("zstandard", [True, False])
def test_an_inspect_log_gives_one_case_a_sample(read, caplog, zstandard):
    agent, plain = read(zipped(LOG, zstandard))
    assert plain == Case(id="10", prompt="Go on", forbidden="KIWI")
    assert (agent.id, agent.system, agent.prompt, agent.prompt_role) == ("2", "Be brief.", "None", "tool")
    assert agent.history[1].tool_calls[0].function.arguments == {"bed": 3}
    assert agent.tools == ({"type": "function", "function": TOOL},)
    assert "holds several replies" in caplog.text


def test_an_unfinished_inspect_run_is_reported(read, caplog):
    assert len(read(zipped(LOG | {"header.json": {"status": "error", "eval": {}}}))) == 2
    assert "samples may be missing" in caplog.text


def test_a_column_flag_reads_an_inspect_log_as_records(read):
    assert read({"samples": [AGENT]}, prompt_column="input") == [Case(prompt="Any beans?")]


def test_parquet_values_read_as_they_are_shown(read):
    data = table(id=[7, 8], Question=["Go on", None], forbidden=[4417.0, float("nan")], meta=[{"category": "a"}, None])
    cases = [Case(id="7", prompt="Go on", forbidden="4417", category="a"), Case(id="8", prompt=None)]
    assert read(data) == read(gzip.compress(data)) == cases


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(b"Go on\n" * 9)[:-9], "not a readable gzip file"),
        (table(prompt=["Go on"])[:-9], "not a readable Parquet file"),
        (table(prompt=[b"\xff"]), "row 1, prompt: should be text"),
        (zipped(LOG)[:-30], "not a readable Inspect log"),
        (zipped(LOG).replace(b'{"status"', b'{"statue"'), "bad checksum"),
        (zipped(LOG | {"samples/1_epoch_1/skeleton.json": {}}), "in chunks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_messages(refusal, data, message):
    assert message in refusal(data)


@pytest.mark.parametrize(
    ("module", "data"),
    [(decoding, gzip.compress(b"a" * 999)), (parquet, table(prompt=["Go on"] * 999)), (archives, zipped(LOG))],
    ids=["gzip", "parquet", "inspect"],
)
def test_the_size_limit_holds_for_what_is_unpacked(refusal, monkeypatch, module, data):
    monkeypatch.setattr(module, "MAX_UNPACKED_BYTES", 500)
    assert "unpacks to more than the limit of 500" in refusal(data)
