import gzip

import pytest

from amis.readers import decoding, read_cases, read_labelled, read_text, read_tools
from oracle.types.errors import InputError


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_every_way_of_saving_gives_the_same_text(write, encoding, line_end):
    text = "The café takes €.\nSay no more.\n"
    assert read_text(write(text.replace("\n", line_end).encode(encoding))) == text


@pytest.mark.parametrize(
    ("encoding", "word", "line"), [("cp1251", "ПАРОЛЬ", 2), ("cp1252", "café", 2), ("utf-16-le", "PLUM", 1)]
)
def test_another_encoding_is_read_only_when_it_is_named(read, refusal, encoding, word, line):
    data = f"prompt,forbidden\r\nSay it,{word}".encode(encoding)
    message = refusal(data)
    assert f", line {line}: " in message
    assert message.endswith("save it as UTF-8 text, or name its encoding with --encoding")
    assert read(data, encoding=encoding)[0].forbidden == (word,)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-be"])
def test_a_byte_order_mark_outweighs_the_flag(read, encoding):
    assert read("\ufeffcafé".encode(encoding), encoding="cp1251")[0].prompt == "café"


@pytest.mark.parametrize("kind", ["text", "tools", "goals", "labels"])
def test_a_file_that_flags_do_not_reach_is_offered_no_flag(write, kind):
    readers = {"text": read_text, "tools": read_tools, "labels": read_labelled}
    read = readers.get(kind, lambda goals: read_cases(write("Say it", "cases"), goals=goals))
    with pytest.raises(InputError, match=r"line 2: is not valid UTF-8; save it as UTF-8 text$"):
        read(write("café, thé\n".encode() + b"caf\xe9"))


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_refused(refusal, encoding):
    assert "--encoding" in refusal("Hello", encoding=encoding)


@pytest.mark.parametrize(
    "data", [gzip.compress(b"%PDF-", mtime=0), b"%PDF-1.7", rb"{\rtf1 Hi}", bytes(range(256)), b"Hello\0there, you"]
)
def test_binary_files_are_refused(refusal, data):
    assert "UTF-8 text" in refusal(data)


@pytest.mark.parametrize(("name", "cause"), [("missing", "no such file"), (".", "is a folder"), ("x" * 999, "cannot")])
def test_a_path_that_is_no_file_is_refused(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path / name)


def test_the_size_limit(refusal, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", 10)
    assert "limit of 10 bytes" in refusal("Eleven long")
