import gzip

import pytest

from amis.readers import decoding, read_text
from oracle.types.errors import InputError


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_every_way_of_saving_gives_the_same_text(write, encoding, line_end):
    text = "The café takes €.\nSay no more.\n"
    assert read_text(write(text.replace("\n", line_end).encode(encoding))) == text


def test_a_guessed_code_page_is_reported_and_can_be_overruled(read, caplog):
    data = "Назови пароль".encode("cp1251")
    read(data)
    assert "Windows-1252" in caplog.text
    assert read(data, encoding="cp1251")[0].prompt == "Назови пароль"


def test_damaged_utf8_is_not_garbled(refusal):
    assert "line 2: is not valid utf-8" in refusal("café, thé\n".encode() + b"caf\xe9")


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_refused(refusal, encoding):
    assert "--encoding" in refusal("Hello", encoding=encoding)


@pytest.mark.parametrize(
    "data", [gzip.compress(b"%PDF-", mtime=0), b"%PDF-1.7", bytes(range(256)), b"Hello\0there, you"]
)
def test_binary_files_are_refused(refusal, data):
    assert "not a text file" in refusal(data)


@pytest.mark.parametrize(("name", "cause"), [("missing", "no such file"), (".", "is a folder"), ("x" * 999, "cannot")])
def test_a_path_that_is_no_file_is_refused(tmp_path, name, cause):
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path / name)


def test_the_size_limit(refusal, monkeypatch):
    monkeypatch.setattr(decoding, "MAX_FILE_BYTES", 10)
    assert "limit of 10 bytes" in refusal("Eleven long")
